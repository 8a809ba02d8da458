import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { isAdmin } from "../core/session.js";
import { badge, link, NOTHING, pageHead, when } from "../parts/basics.js";
import { listing, loadList, searchBox } from "../parts/listing.js";
import { clipped, table } from "../parts/table.js";

const COLUMNS = [
  { title: "Policy", cell: ({ id, policy }) => link("policies", id, policy.name) },
  {
    title: "Schedule",
    cell: ({ policy }) => [
      h("code", {}, policy.schedule),
      h("span.muted", {}, ` · ${policy["time-zone"]}`),
    ],
  },
  {
    title: "Repository",
    cell: ({ policy }) =>
      clipped(policy.copy ? `${policy.repository} → ${policy.copy.to}` : policy.repository),
  },
  {
    title: "Objective",
    width: 7,
    class: "number",
    cell: ({ policy }) => policy.objective ?? NOTHING,
  },
  { title: "Volumes", width: 7, class: "number", cell: ({ volumes }) => number(volumes) },
  {
    title: "Next run",
    width: 8,
    cell: ({ policy, next_run }) => (policy.paused ? badge("paused") : when(next_run)),
  },
];

export const title = () => "Policies";
export const load = (route) => loadList("/policies", route, []);

export function view(policies) {
  const list = listing(policies, {
    controls: searchBox("Search policies"),
    draw: (items) => table("Policies", COLUMNS, items),
    empty: {
      icon: "policies",
      title: "No policies yet",
      text: "A policy chooses volumes, and says when they are backed up. Policies come from a file.",
      command: isAdmin() && "blockhaul fleet policies apply policies.toml",
    },
  });
  return [pageHead({ title: "Policies" }), h("div.card", {}, list)];
}
