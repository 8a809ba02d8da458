// A page has `title(data)`, `load(route)` and `view(data, route)`. It may add `seconds(data)`, the
// time between refreshes, and `showsSummary`, to have the fleet's numbers loaded each time too.

import { h } from "../core/dom.js";
import { href } from "../core/route.js";
import { emptyState, pageHead } from "../parts/basics.js";
import * as audit from "./audit.js";
import * as job from "./job.js";
import * as jobs from "./jobs.js";
import * as overview from "./overview.js";
import * as policies from "./policies.js";
import * as policy from "./policy.js";
import * as spoke from "./spoke.js";
import * as spokes from "./spokes.js";
import * as volume from "./volume.js";
import * as volumes from "./volumes.js";

// For each section: its list, and the page of one item.
const SECTIONS = new Map([
  ["", [overview]],
  ["overview", [overview]],
  ["spokes", [spokes, spoke]],
  ["volumes", [volumes, volume]],
  ["jobs", [jobs, job]],
  ["policies", [policies, policy]],
  ["audit", [audit]],
]);

const missing = {
  title: () => "Not found",
  load: async () => ({}),
  view: () => [
    pageHead({ title: "Not found" }),
    h(
      "div.card",
      {},
      emptyState(
        { title: "There is no such page" },
        h("a.button", { href: href("") }, "Go to the overview"),
      ),
    ),
  ],
};

export function pageFor({ section, id }) {
  return SECTIONS.get(section)?.[id ? 1 : 0] ?? missing;
}
