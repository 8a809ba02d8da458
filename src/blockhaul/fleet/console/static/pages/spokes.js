import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { live } from "../core/live.js";
import { isAdmin } from "../core/session.js";
import { badge, labels, link, NOTHING, pageHead, when } from "../parts/basics.js";
import { activeFilters, choices, listing, loadList, searchBox } from "../parts/listing.js";
import { clipped, table } from "../parts/table.js";

const count = (value) => (value ? number(value) : NOTHING);
const COLUMNS = [
  { title: "Spoke", width: 13, cell: (spoke) => link("spokes", spoke.id, spoke.name) },
  { title: "State", width: 7, cell: (spoke) => badge(spoke.state) },
  { title: "Labels", cell: (spoke) => labels("spokes", spoke.labels) },
  {
    title: "Problems",
    width: 6,
    class: "number",
    cell: (spoke) => (spoke.problems ? h("span.count.bad", {}, number(spoke.problems)) : NOTHING),
  },
  { title: "Volumes", width: 5.5, class: "number", cell: (spoke) => count(spoke.volumes) },
  { title: "Running", width: 5.5, class: "number", cell: (spoke) => count(spoke.running) },
  { title: "Queued", width: 5.5, class: "number", cell: (spoke) => count(spoke.queued) },
  { title: "Version", width: 6, cell: (spoke) => clipped(spoke.version) },
  { title: "Last seen", width: 7.5, cell: (spoke) => when(spoke.last_seen) },
];

export const title = () => "Spokes";
export const load = (route) => loadList("/spokes", route, ["state", "label"]);

export function view(spokes) {
  const list = listing(spokes, {
    controls: [
      searchBox("Search spokes"),
      choices("state", ["online", "offline", "revoked"], live.summary.spokes),
      activeFilters("label"),
    ],
    draw: (items) => table("Spokes", COLUMNS, items),
    empty: {
      icon: "spokes",
      title: "No spoke has enrolled yet",
      text: "A spoke joins with a one-time token.",
      command: isAdmin() && "blockhaul fleet enrol site-a",
    },
  });
  return [pageHead({ title: "Spokes" }), h("div.card", {}, list)];
}
