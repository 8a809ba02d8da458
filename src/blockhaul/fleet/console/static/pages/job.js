import { cancelButton } from "../actions/cancel.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized, dateTime, number, size } from "../core/format.js";
import { card, exactly, facts, link, notice, pageHead } from "../parts/basics.js";
import { isActive, jobState, progress, secondsFor, took, waitingFor } from "../parts/jobs.js";
import { stages } from "../parts/stages.js";

export const title = (job) =>
  job ? `${capitalized(job.kind)} of ${job.volume_name ?? job.task.repository}` : "Job";
export const seconds = (job) => secondsFor([job]);
export const load = ({ id }) => get(path`/jobs/${id}`);

export function view(job) {
  const { result } = job;
  return [
    pageHead({
      title: title(job),
      state: jobState(job),
      about: h("code", {}, job.id),
      actions: isActive(job) && cancelButton(job),
    }),
    job.state === "failed" &&
      notice("bad", job.damaged && h("strong", {}, "Damage was found: "), job.error),
    (result?.warnings ?? []).map((warning) => notice("warn", warning)),
    isActive(job) &&
      card(
        "Progress",
        h("span.muted", {}, job.progress?.phase),
        h("div.padded", {}, job.state === "running" ? progress(job) : waitingFor(job)),
      ),
    h(
      "div.figures",
      {},
      card("Details", null, details(job)),
      card("What was asked", null, task(job.task)),
      result && card("Result", null, outcome(result)),
      result?.stages &&
        card("Where the time went", null, h("div.padded", {}, stages(result.stages))),
      result?.proof && card("Proof", null, proof(result.proof)),
    ),
    job.failures.length > 0 && card("Failed attempts", null, failures(job)),
  ];
}

function code(text) {
  return text && h("code", {}, text);
}

function details(job) {
  return facts({
    Volume: job.volume && link("volumes", job.volume, job.volume_name),
    Spoke: link("spokes", job.spoke, job.spoke_name),
    Policy: job.policy && link("policies", job.policy, job.policy),
    "Requested by": job.requested_by,
    Attempts: `${job.attempt} of at most ${job.attempts}`,
    Created: exactly(job.created),
    Started: exactly(job.started),
    Finished: exactly(job.finished),
    Took: took(job),
  });
}

/** Field by field, so that a kind of job that is newer than this page is shown too. */
function task({ kind, ...fields }) {
  const text = (value) => {
    if (Array.isArray(value)) return value.join(", ");
    if (typeof value === "boolean") return value ? "yes" : "no";
    return value && typeof value === "object"
      ? text(
          Object.entries(value)
            .filter(([, each]) => each)
            .map((pair) => pair.join(" ")),
        )
      : value;
  };
  return facts(
    Object.fromEntries(
      Object.entries(fields).map(([name, value]) => [
        capitalized(name.replaceAll("_", " ")),
        text(value),
      ]),
    ),
  );
}

function outcome(result) {
  const bytes = (value) => value != null && `${value < 0 ? "−" : ""}${size(Math.abs(value))}`;
  return facts({
    Snapshot: code(result.snapshot),
    "Recovery point": exactly(result.time),
    Snapshots: result.snapshots != null && number(result.snapshots),
    Size: bytes(result.size),
    Read: bytes(result.bytes_read),
    New: bytes(result.bytes_new),
    Uploaded: bytes(result.bytes_uploaded),
    Downloaded: bytes(result.bytes_downloaded),
    Written: bytes(result.bytes_written),
    Freed: bytes(result.bytes_freed),
    "Change tracking":
      result.tracking &&
      Object.entries(result.tracking).map(([member, how]) => h("div", {}, `${member}: ${how}`)),
  });
}

function proof({ snapshot, members, bytes, time }) {
  return facts({
    Proved: `${size(bytes)} were downloaded, and every block matched its hash`,
    When: exactly(time),
    Snapshot: code(snapshot),
    Roots: members.map((member) =>
      h("div", {}, `${member.name} (${size(member.size)}) `, code(member.root)),
    ),
  });
}

function failures(job) {
  return facts(
    Object.fromEntries(
      job.failures.map(({ attempt, time, error }) => [
        `Attempt ${attempt}`,
        [h("span.muted", {}, `${dateTime(time, true)} · `), error],
      ]),
    ),
  );
}
