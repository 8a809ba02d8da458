import { h } from "../core/dom.js";
import { dateTime } from "../core/format.js";
import { refiltered } from "../core/route.js";
import { badge, pageHead } from "../parts/basics.js";
import { activeFilters, listing, loadList, searchBox } from "../parts/listing.js";
import { clipped, table } from "../parts/table.js";

const only = (name, text) =>
  h("a", { href: refiltered({ [name]: text }), title: `Only ${text}` }, text);
const COLUMNS = [
  { title: "Time", width: 11.5, cell: ({ time }) => dateTime(time, true) },
  { title: "Who", width: 8, cell: ({ actor }) => only("actor", actor) },
  {
    title: "Action",
    width: 10.5,
    class: "wraps",
    cell: ({ action, allowed }) =>
      h("span", {}, only("action", action), !allowed && [" ", badge("refused")]),
  },
  { title: "Subject", width: 10, cell: ({ subject }) => clipped(subject) },
  { title: "Detail", class: "wraps", cell: ({ detail }) => clipped(detail, { class: "muted" }) },
  { title: "From", width: 8.5, cell: ({ address }) => clipped(address) },
];

export const title = () => "Audit log";
export const load = (route) => loadList("/audit", route, ["actor", "action"]);

export function view(entries) {
  const list = listing(entries, {
    controls: [searchBox("Search the log"), activeFilters("actor", "action")],
    draw: (items) => table("Audit log", COLUMNS, items),
    empty: { icon: "audit", title: "Nothing has been changed yet" },
  });
  return [pageHead({ title: "Audit log" }), h("div.card", {}, list)];
}
