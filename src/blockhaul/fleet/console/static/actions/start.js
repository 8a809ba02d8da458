// Starting the jobs that overwrite nothing.

import { newId, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { counted } from "../core/format.js";
import { href } from "../core/route.js";
import { link } from "../parts/basics.js";
import { field, openForm } from "../parts/dialog.js";
import { toast } from "../parts/toasts.js";

async function start(request) {
  const job = await send("POST", "/jobs", request);
  toast(`The ${job.kind} is queued. `, link("jobs", job.id, "Follow it"));
}

export function openBackup(volume, spoke) {
  const id = newId();
  const ways = [
    ...volume.policies.map((policy) => [`By the policy ${policy}`, { policy }]),
    ...spoke.repositories.map(({ name }) => [`To the repository ${name}`, { repository: name }]),
  ];
  const options = ways.map(([text], value) => h("option", { value }, text));
  const hint =
    volume.policies.length > 0 && "A policy brings its repository, limits, retention and copy.";
  openForm({
    title: `Back up ${volume.name}`,
    body: field("How", h("select", { name: "way" }, options), hint),
    verb: "Start the backup",
    submit: ({ way }) => start({ id, kind: "backup", volume: volume.id, ...ways[way][1] }),
  });
}

export function openDrill(volume) {
  const id = newId();
  openForm({
    title: `Drill ${volume.name}`,
    body: h(
      "p",
      {},
      `${volume.spoke_name} downloads all of the newest snapshot and checks each block, as a restore would. Nothing is written.`,
    ),
    verb: "Start the drill",
    submit: () => start({ id, kind: "drill", volume: volume.id }),
  });
}

export function openPolicyRun({ id, policy, volumes }) {
  openForm({
    title: `Run ${policy.name} now?`,
    body: h("p", {}, `This backs up its ${counted(volumes, "volume")}, beside the schedule.`),
    verb: "Start the backups",
    async submit() {
      const { ids } = await send("POST", path`/policies/${id}/run`);
      toast(
        `Queued ${counted(ids.length, "backup")}. `,
        h("a", { href: href("jobs", null, { policy: policy.name }) }, "Follow them"),
      );
    },
  });
}
