// A list that is searched, filtered and paged by the hub. Its whole state is in the address.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { currentRoute, href, refiltered, replace } from "../core/route.js";
import { emptyState, stateName, toneOf } from "./basics.js";
import { icon } from "./icons.js";

const MOST_COUNTED = 10_000;
const TYPING_MILLISECONDS = 150;
// Cursors only lead forward. For each page that was reached from another: that one, and the offset.
const trail = new Map();
let typing;

export async function loadList(address, { query }, filters, { limit = 50, ...fixed } = {}) {
  const given = Object.fromEntries(["q", ...filters].map((name) => [name, query[name]]));
  const page = await get(address, { ...given, ...fixed, limit, cursor: query.after });
  const place = (cursor) => JSON.stringify([address, given, fixed, cursor]);
  const here = query.after ? trail.get(place(query.after)) : { offset: 0 };
  const offset = here?.offset == null ? null : here.offset + page.items.length;
  if (page.next) trail.set(place(page.next), { previous: query.after ?? null, offset });
  return {
    ...page,
    ...here,
    isFirst: !query.after,
    isFiltered: Object.values(given).some(Boolean),
  };
}

/** `draw` makes a table of the items, and `empty` says why there are none. */
export function listing(page, { controls, draw, empty }) {
  const { section, id } = currentRoute();
  const showAll = h("a.button", { href: href(section, id) }, "Show all");
  const nothing =
    page.isFiltered || !page.isFirst
      ? emptyState({ title: "Nothing matches" }, showAll)
      : emptyState(empty);
  return [
    h("div", { "data-paged": true }),
    controls && h("div.toolbar", {}, controls),
    h("div.results", {}, page.items.length ? draw(page.items) : nothing),
    page.items.length > 0 && pager(page),
  ];
}

function pager({ items, next, total, offset, previous, isFirst }) {
  const all = `${number(total)}${total === MOST_COUNTED ? "+" : ""}`;
  const range =
    offset == null
      ? number(items.length)
      : `${number(offset + 1)}–${number(offset + items.length)}`;
  const step = (text, key, isPossible, after) =>
    h(
      "a.button",
      isPossible
        ? { href: refiltered({ after }), "data-key": key }
        : { role: "link", "aria-disabled": true },
      text,
    );
  return h(
    "div.pager",
    {},
    h("span.muted", {}, `${range} of ${all}`),
    (next || !isFirst) && [
      step(isFirst || previous !== undefined ? "Previous" : "First", "[", !isFirst, previous),
      step("Next", "]", next, next),
    ],
  );
}

export function searchBox(label) {
  const search = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      target.dataset.sent = target.value;
      if (target.isConnected) replace(refiltered({ q: target.value }));
    }, TYPING_MILLISECONDS);
  };
  const value = currentRoute().query.q ?? "";
  const props = {
    type: "search",
    value,
    oninput: search,
    placeholder: label,
    "aria-label": label,
    "data-key": "/",
  };
  const leave = ({ key, target }) => {
    if (key === "Escape" && !target.value) target.closest("main").focus({ preventScroll: true });
  };
  return h(
    "div.search",
    {},
    icon("search"),
    h("input", {
      ...props,
      onkeydown: leave,
      maxlength: 200,
      autocomplete: "off",
      spellcheck: "false",
    }),
  );
}

/** One link for each value of a filter. Those that `counts` shows to be empty are left out. */
export function choices(name, values, counts) {
  const { query } = currentRoute();
  // The counts are the whole fleet's, so they would mislead beside another filter.
  const isCounted = counts && Object.keys(query).every((key) => key === name || key === "after");
  const choice = (value) =>
    h(
      "a",
      {
        key: value ?? "",
        href: refiltered({ [name]: value }),
        "aria-current": (query[name] ?? null) === value ? "true" : null,
      },
      value && counts && h("span.dot", { class: toneOf(value) }),
      value ? stateName(value) : "All",
      value && isCounted && h("span.muted", {}, number(counts[value] ?? 0)),
    );
  const offered = values.filter((value) => !counts || counts[value] || query[name] === value);
  return (
    offered.length > 0 &&
    h(
      "div.choices",
      { role: "group", "aria-label": `Filter by ${name}` },
      [null, ...offered].map(choice),
    )
  );
}

export function dropdown(name, values) {
  const props = {
    "aria-label": `Filter by ${name}`,
    value: currentRoute().query[name] ?? "",
    onchange: ({ target }) => replace(refiltered({ [name]: target.value })),
  };
  return h(
    "select",
    props,
    h("option", { value: "" }, `Any ${name}`),
    values.map((value) => h("option", { value }, stateName(value))),
  );
}

/** Filters that a link has set, each with a way to remove it. */
export function activeFilters(...names) {
  const { query } = currentRoute();
  const chip = (name) =>
    h(
      "a.filter",
      { key: name, href: refiltered({ [name]: null }) },
      h("span.unseen", {}, "Remove the filter "),
      h("span.clipped", {}, `${name}: ${query[name]}`),
      icon("close"),
    );
  return names.filter((name) => query[name]).map(chip);
}
