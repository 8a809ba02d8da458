// Volumes, as the rows of a table.

import { h } from "../core/dom.js";
import { duration, size } from "../core/format.js";
import { badge, joined, link, NOTHING, volumeLink, when } from "./basics.js";
import { table } from "./table.js";

export const VOLUME_STATES = [
  "damaged",
  "overdue",
  "failing",
  "unprotected",
  "waiting",
  "ok",
  "gone",
];

export function policyLinks(volume) {
  return joined(volume.policies.map((name) => link("policies", name, name)));
}

export function volumeTable(volumes, omit = []) {
  const columns = [
    {
      title: "Volume",
      cell: ({ id, name, spoke_name }) => volumeLink({ volume: id, volume_name: name, spoke_name }),
    },
    { title: "State", width: 8.5, cell: (volume) => badge(volume.state) },
    {
      title: "Spoke",
      width: 11,
      cell: (volume) => link("spokes", volume.spoke, volume.spoke_name),
    },
    { title: "Policies", width: 8, cell: (volume) => policyLinks(volume) ?? NOTHING },
    {
      title: "Last backup",
      width: 7.5,
      cell: (volume) => when(volume.last_backup, h("span.muted", {}, "never")),
    },
    {
      title: "Objective",
      width: 6,
      class: "number",
      cell: (volume) => (volume.objective ? duration(volume.objective) : NOTHING),
    },
    {
      title: "Size",
      width: 6,
      class: "number",
      cell: (volume) => (volume.size == null ? NOTHING : size(volume.size)),
    },
  ];
  return table(
    "Volumes",
    columns.filter((column) => !omit.includes(column.title)),
    volumes,
  );
}
