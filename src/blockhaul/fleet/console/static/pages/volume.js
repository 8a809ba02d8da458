// One volume: how safe it is, its history, and the jobs that an admin can start for it.

import { openRestore } from "../actions/restore.js";
import { openBackup, openDrill } from "../actions/start.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { dateTime, duration, size } from "../core/format.js";
import { now } from "../core/live.js";
import { isAdmin } from "../core/session.js";
import { button, card, labels, link, notice, pageHead, tile, when } from "../parts/basics.js";
import { historyPlots } from "../parts/history.js";
import { jobTable, secondsFor } from "../parts/jobs.js";
import { listing, loadList } from "../parts/listing.js";
import { problemTable } from "../parts/problems.js";
import { policyLinks } from "../parts/volumes.js";

const PLOTTED = 90;

export const title = (data) => data?.volume.name ?? "Volume";
export const seconds = ({ jobs }) => secondsFor(jobs.items);

export async function load(route) {
  const volume = await get(path`/volumes/${route.id}`);
  const [spoke, problems, ended, jobs] = await Promise.all([
    get(path`/spokes/${volume.spoke}`),
    get("/problems", { volume: volume.id }),
    get("/jobs", { volume: volume.id, kind: "backup", state: "ended", limit: PLOTTED }),
    loadList("/jobs", route, [], { volume: volume.id, limit: 15 }),
  ]);
  // After many failures, the snapshots that matter most are older than all that is plotted.
  const hidesSome = ended.next && !ended.items.some(hasSnapshot);
  const older =
    hidesSome &&
    (await get("/jobs", { volume: volume.id, kind: "backup", state: "succeeded", limit: PLOTTED }));
  const plotted = ended.items.filter((job) => job.state !== "cancelled").reverse();
  const backups = (older || ended).items.filter(hasSnapshot);
  if (!backups.length && volume.last_snapshot) backups.push(lastBackup(volume));
  return { volume, spoke, problems, jobs, plotted, backups };
}

/** In place of its job, which the hub's history has dropped. */
function lastBackup({ id, last_repository, last_snapshot, last_backup }) {
  const result = { snapshot: last_snapshot, time: last_backup };
  return { id, task: { repository: last_repository }, result };
}

function hasSnapshot(job) {
  return job.kind === "backup" && Boolean(job.result?.snapshot);
}

export function view({ volume, spoke, problems, jobs, plotted, backups }) {
  const about = [
    h("code", {}, volume.source),
    " on ",
    link("spokes", spoke.id, spoke.name),
    " ",
    labels("volumes", volume.labels),
  ];
  const restoreThis = (job) =>
    hasSnapshot(job) &&
    button("Restore", () => openRestore(volume, spoke, backups, job), {
      class: "small",
      "data-key": "r",
      "aria-label": `Restore the backup of ${dateTime(job.finished, true)}`,
    });
  const list = listing(jobs, {
    draw: (items) => jobTable(items, { omit: ["Volume"], action: restoreThis, dated: true }),
    empty: {
      icon: "jobs",
      title: volume.last_backup
        ? "Its jobs are older than the hub's history"
        : "It has never been backed up",
      text: "Its size, change and duration are plotted here after the next backup.",
    },
  });
  return [
    pageHead({
      title: volume.name,
      state: volume.state,
      about,
      actions: isAdmin() && actions(volume, spoke, backups),
    }),
    volume.state === "gone" &&
      notice("warn", "Its spoke no longer finds it. Its snapshots can still be restored."),
    problems.total > 0 &&
      card("Needs attention", null, problemTable(problems.items, ["Volume", "Spoke"])),
    tiles(volume),
    plotted.length > 0 && historyPlots(plotted),
    card("Jobs", null, list),
  ];
}

function actions(volume, spoke, backups) {
  const allows = (kind) => spoke.state !== "revoked" && spoke.kinds.includes(kind);
  const canBackUp = allows("backup") && volume.state !== "gone" && spoke.repositories.length > 0;
  return [
    backups.length > 0 &&
      allows("drill") &&
      button("Drill", () => openDrill(volume), { "data-key": "d" }),
    backups.length > 0 &&
      button("Restore", () => openRestore(volume, spoke, backups), { "data-key": "r" }),
    canBackUp &&
      button("Back up now", () => openBackup(volume, spoke), { class: "primary", "data-key": "b" }),
  ];
}

function tiles(volume) {
  const { last_backup, last_drill, objective } = volume;
  const spare = objective && last_backup && objective - (now() - new Date(last_backup)) / 1000;
  const margin =
    spare &&
    (spare > 0
      ? `${duration(spare, true)} to spare`
      : h("span.toned.bad", {}, `missed by ${duration(-spare, true)}`));
  const policies = policyLinks(volume);
  return h(
    "div.tiles",
    {},
    tile(
      "Last backup",
      when(last_backup, "Never"),
      last_backup && `${dateTime(last_backup)}, to ${volume.last_repository}`,
    ),
    tile(
      "Objective",
      objective ? duration(objective) : "None",
      policies ? [margin && [margin, " · "], policies] : "No policy chooses it",
    ),
    tile(
      "Last drill",
      when(last_drill, "Never"),
      last_drill ? "Every block was read back" : "No restore has been proved",
    ),
    tile("Size", volume.size == null ? "Unknown" : size(volume.size), volume.kind),
  );
}
