// A table whose rows the keys move among. A click anywhere on a row follows its first link.

import { h } from "../core/dom.js";

/**
 * A column is `{ title, cell, width, class }`, with its width in rem. Widths are fixed, so that
 * nothing shifts as the data changes, and columns with none share the rest.
 */
export function table(name, columns, items) {
  const shown = columns.filter(Boolean);
  const least = shown.reduce((total, column) => total + (column.width ?? 9), 0);
  const heading = ({ title, width, class: names }) =>
    h(
      "th",
      { scope: "col", class: names, style: { width: width ? `${width}rem` : "auto" } },
      title ?? h("span.unseen", {}, "Actions"),
    );
  const row = (item) =>
    h(
      "tr",
      { key: item.id, "data-row": `${name} ${item.id}`, onclick: follow },
      shown.map((column) => h("td", { class: column.class }, column.cell(item))),
    );
  return h(
    "div.scroller",
    {},
    h(
      "table",
      { "aria-label": name, style: { "min-width": `${least}rem` } },
      h("thead", {}, h("tr", {}, shown.map(heading))),
      h("tbody", {}, items.map(row)),
    ),
  );
}

function follow({ target, currentTarget }) {
  if (!target.closest("a, button") && getSelection().isCollapsed)
    currentTarget.querySelector("a")?.click();
}

/** Text that may be cut short, and is whole in its tooltip. */
export function clipped(text, props) {
  return h("span.clipped", { title: text, ...props }, text);
}
