// A restore, in two steps: what and where, and then what that will overwrite.

import { get, newId, path, send } from "../core/api.js";
import { h, render } from "../core/dom.js";
import { dateTime, size } from "../core/format.js";
import { go, href } from "../core/route.js";
import { facts, joined, notice, when } from "../parts/basics.js";
import { checkbox, field, openForm, textInput } from "../parts/dialog.js";

const SUGGESTIONS = 20;

/** `backups` are jobs that succeeded, and `first` is the one to offer. */
export function openRestore(volume, home, backups, first = backups[0]) {
  const offered = backups.some(({ id }) => id === first.id) ? backups : [first, ...backups];
  openForm(choosing({ volume, home, backups: offered }, { backup: first.id, spoke: home.name }));
}

function snapshotText({ result, finished }) {
  const parts = [dateTime(result.time ?? finished, true), result.snapshot.slice(0, 8)];
  return [...parts, ...(result.size == null ? [] : [size(result.size)])].join(" · ");
}

function targetHint(spoke) {
  const patterns = joined(spoke.targets.map((target) => h("code", {}, target)));
  return patterns && spoke.kinds.includes("restore")
    ? [`${spoke.name} allows `, patterns]
    : `${spoke.name} allows no restores. Choose another spoke, or add targets to its file.`;
}

function choosing(source, given) {
  const option = (job) =>
    h("option", { value: job.id, defaultSelected: job.id === given.backup }, snapshotText(job));
  return {
    title: `Restore ${source.volume.name}`,
    body: [
      field(
        "Snapshot",
        h("select", { name: "backup" }, source.backups.map(option)),
        "Retention may have removed an old one.",
      ),
      field(
        "On the spoke",
        textInput("spoke", given.spoke, {
          required: true,
          list: "spoke-names",
          oninput: suggest,
          onfocus: suggest,
        }),
      ),
      h("datalist", { id: "spoke-names", "data-own-children": true }),
      field(
        "Target",
        textInput("target", given.target, {
          required: true,
          autofocus: true,
          "aria-describedby": "targets",
        }),
      ),
      h(
        "p.muted.hint",
        { id: "targets", "data-own-children": true },
        targetHint(given.runner ?? source.home),
      ),
      h(
        "details",
        { open: Boolean(given.member || given.path) },
        h("summary", {}, "Only a part"),
        field("Member", textInput("member", given.member), "One disk of a VM."),
        field("Path", textInput("path", given.path), "One file or directory."),
      ),
      checkbox("Overwrite the target if it exists", {
        name: "overwrite",
        defaultChecked: Boolean(given.overwrite),
      }),
    ],
    verb: "Review",
    submit: (fields) =>
      review(source, { ...fields, spoke: fields.spoke.trim(), target: fields.target.trim() }),
  };
}

async function suggest({ target: input }) {
  const typed = input.value;
  const { items } = await get("/spokes", { q: typed.trim(), limit: SUGGESTIONS }).catch(() => ({
    items: [],
  }));
  if (input.value !== typed || !input.isConnected) return;
  const named = items.find(({ name }) => name === typed.trim());
  render(
    input.list,
    items
      .filter(({ state }) => state !== "revoked")
      .map(({ name }) => h("option", { key: name, value: name })),
  );
  render(
    document.getElementById("targets"),
    named ? targetHint(named) : "Choose a spoke to see what it allows.",
  );
}

async function review(source, given) {
  const backup = source.backups.find(({ id }) => id === given.backup);
  const runner = await get(path`/spokes/${given.spoke}`);
  if (!runner.kinds.includes("restore") || !runner.targets.length)
    throw new Error(`The file of ${runner.name} allows no restores`);
  // Only the spoke can tell that a target fits. This much tells that it cannot.
  if (!runner.targets.some((pattern) => given.target.startsWith(pattern.split(/[*?[]/)[0])))
    throw new Error(`The file of ${runner.name} does not allow that target`);
  // Each spoke has its own name for a repository.
  const location = source.home.repositories.find(
    ({ name }) => name === backup.task.repository,
  )?.location;
  const repository = runner.repositories.find((each) => each.location === location)?.name;
  if (!repository)
    throw new Error(
      `The file of ${runner.name} does not have the repository ${location ?? backup.task.repository}, which holds this snapshot`,
    );
  const { items } = await get("/volumes", { spoke: runner.id, q: given.target, limit: 1000 });
  const victim = items.find((volume) => volume.source === given.target && volume.state !== "gone");
  if (victim && !given.overwrite)
    throw new Error(
      `That target exists on ${runner.name}. Choose another, or allow it to be overwritten`,
    );
  const request = {
    id: newId(),
    kind: "restore",
    volume: source.volume.id,
    spoke: runner.id,
    repository,
    snapshot: backup.result.snapshot,
    target: given.target,
    member: given.member || null,
    paths: given.path ? [given.path] : [],
    overwrite: Boolean(given.overwrite),
  };
  return {
    ...confirming(request, source.volume, backup, runner, victim),
    back: () => choosing(source, { ...given, runner }),
  };
}

function confirming(request, volume, backup, runner, victim) {
  const { target, overwrite } = request;
  return {
    title: overwrite ? "Overwrite this target?" : "Start this restore?",
    body: [
      facts({
        Volume: volume.name,
        Snapshot: snapshotText(backup),
        Member: request.member,
        Path: request.paths[0],
        "On the spoke": runner.name,
        Target: h("code", {}, target),
      }),
      runner.state === "offline" &&
        notice(
          "warn",
          `${runner.name} is offline. The restore will start whenever it returns, unless you cancel it.`,
        ),
      overwrite
        ? notice("bad", loss(target, runner, victim))
        : notice(
            "good",
            "Nothing is overwritten. If the target holds data, the job fails and leaves it alone.",
          ),
      overwrite &&
        field(
          "Type the target to confirm",
          textInput("confirmation", "", { required: true, autofocus: true }),
        ),
    ],
    verb: overwrite ? "Overwrite and restore" : "Start the restore",
    isDangerous: overwrite,
    async submit({ confirmation }) {
      if (overwrite && confirmation.trim() !== target)
        throw new Error("That is not the target. Type it as it stands above");
      go(href("jobs", (await send("POST", "/jobs", request)).id));
    },
  };
}

function loss(target, runner, victim) {
  const replaced = [
    "Whatever is in ",
    h("code", {}, target),
    " on ",
    h("strong", {}, runner.name),
    " will be replaced. This cannot be undone.",
  ];
  if (!victim) return replaced;
  const backedUp = victim.last_backup
    ? [
        "It was last backed up ",
        when(victim.last_backup),
        ", and all that was written since is lost.",
      ]
    : "It has never been backed up.";
  return [
    replaced,
    " It is the volume ",
    h("strong", {}, victim.name),
    victim.size != null && ` (${size(victim.size)})`,
    ". ",
    backedUp,
  ];
}
