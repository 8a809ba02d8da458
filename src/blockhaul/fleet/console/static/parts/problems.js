// Problems, as the rows of a table.

import { dismissButton } from "../actions/dismiss.js";
import { h } from "../core/dom.js";
import { href } from "../core/route.js";
import { isAdmin } from "../core/session.js";
import { badge, link, volumeLink, when } from "./basics.js";
import { clipped, table } from "./table.js";

export function problemTable(problems, omit = []) {
  const columns = [
    { title: "Problem", width: 7.5, cell: (problem) => badge(problem.kind) },
    { title: "Volume", width: 12, class: "lead", cell: volumeLink },
    {
      title: "Spoke",
      width: 11,
      cell: (problem) => link("spokes", problem.spoke, problem.spoke_name),
    },
    { title: "What is wrong", class: "wraps", cell: message },
    { title: "Since", width: 6.5, cell: (problem) => when(problem.since) },
    isAdmin() && { width: 6, class: "end", cell: dismissButton },
  ];
  return table(
    "Problems",
    columns.filter((column) => !omit.includes(column.title)),
    problems,
  );
}

function message({ job, message }) {
  return job
    ? h("a.plain", { href: href("jobs", job), title: message }, message)
    : clipped(message);
}
