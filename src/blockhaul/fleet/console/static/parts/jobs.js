// Jobs, as the rows of a table.

import { cancelButton } from "../actions/cancel.js";
import { h } from "../core/dom.js";
import {
  capitalized,
  counted,
  dateTime,
  duration,
  percent,
  relative,
  size,
} from "../core/format.js";
import { now } from "../core/live.js";
import { isAdmin } from "../core/session.js";
import { badge, link, NOTHING, volumeLink, when } from "./basics.js";
import { clipped, table } from "./table.js";

export function isActive(job) {
  return job.state === "queued" || job.state === "running";
}

/** How often to refresh a page that shows these. */
export function secondsFor(jobs) {
  return jobs.some(isActive) ? 2 : null;
}

export function jobState(job) {
  if (isActive(job) && job.cancelling) return "cancelling";
  return job.state === "queued" && job.failures.length ? "retrying" : job.state;
}

export function took({ started, finished, state }) {
  const end = finished ? new Date(finished) : state === "running" && now();
  return started && end ? duration(Math.max(0, end - new Date(started)) / 1000) : null;
}

/** `omit` names the columns that the page makes plain. `action` is for jobs that have ended. */
export function jobTable(jobs, { omit = [], action, dated } = {}) {
  const columns = [
    { title: "Job", width: 5.5, cell: (job) => link("jobs", job.id, capitalized(job.kind)) },
    { title: "State", width: 8, cell: (job) => badge(jobState(job)) },
    { title: "Volume", cell: volumeLink },
    { title: "Spoke", width: 11, cell: (job) => link("spokes", job.spoke, job.spoke_name) },
    { title: "Progress or outcome", width: omit.includes("Volume") ? null : 16, cell: outcome },
    {
      title: "Created",
      width: dated ? 9.5 : 6.5,
      cell: (job) => (dated ? dateTime(job.created) : when(job.created)),
    },
    { title: "Took", width: 7, class: "number", cell: (job) => took(job) ?? NOTHING },
    isAdmin() && {
      width: 6,
      class: "end",
      cell: (job) => (isActive(job) ? cancelButton(job, "small") : action?.(job)),
    },
  ];
  return table(
    "Jobs",
    columns.filter((column) => !omit.includes(column.title)),
    jobs,
  );
}

export function progress({ progress }) {
  const share = progress?.total ? Math.min(1, progress.done / progress.total) : null;
  const amount = share === null ? null : `${percent(share)} of ${size(progress.total)}`;
  return h(
    "div.progress",
    {},
    h("progress", { max: 1, value: share, "aria-label": "Progress" }),
    clipped(amount ?? (progress?.phase || "starting"), { class: "muted" }),
  );
}

export function waitingFor({ not_before, failures, attempt, attempts }) {
  const start =
    not_before && new Date(not_before) > now()
      ? `starts ${relative(not_before, now())}`
      : "waits for its turn";
  return failures.length ? `Attempt ${attempt + 1} of ${attempts} ${start}` : capitalized(start);
}

function outcome(job) {
  if (job.state === "running") return progress(job);
  if (job.state === "queued") return clipped(waitingFor(job), { class: "muted" });
  if (job.error)
    return clipped(job.error, { class: job.state === "failed" ? "toned bad" : "muted" });
  return job.result ? clipped(resultText(job.kind, job.result)) : NOTHING;
}

function resultText(kind, result) {
  const snapshots = counted(result.snapshots ?? 0, "snapshot");
  const texts = {
    backup: `${size(result.bytes_new ?? 0)} new of ${size(result.size ?? 0)}`,
    restore: `${size(result.bytes_written ?? 0)} written`,
    copy: `${snapshots} copied`,
    prune: `${snapshots} forgotten, ${size(Math.max(0, result.bytes_freed ?? 0))} freed`,
    verify: `${snapshots} sound`,
    drill: `${size(result.proof?.bytes ?? 0)} read back`,
  };
  return [texts[kind], result.warnings?.length && counted(result.warnings.length, "warning")]
    .filter(Boolean)
    .join(", ");
}
