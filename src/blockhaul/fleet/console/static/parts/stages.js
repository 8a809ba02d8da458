// Where a job's time went.

import { h } from "../core/dom.js";
import { capitalized, duration, percent } from "../core/format.js";
import { sum } from "./basics.js";

// The order in which a block passes through them. Others follow.
const ORDER = ["get", "open", "read", "hash", "dedupe", "compress", "seal", "upload", "write"];
const place = ([name]) => (ORDER.includes(name) ? ORDER.indexOf(name) : ORDER.length);

export function stages(seconds) {
  const all = Object.entries(seconds ?? {})
    .filter(([, spent]) => spent > 0)
    .sort((a, b) => place(a) - place(b));
  if (!all.length) return h("p.muted", {}, "No stages were reported.");
  const total = sum(all.map(([, spent]) => spent));
  const longest = Math.max(...all.map(([, spent]) => spent));
  const row = ([name, spent]) =>
    h(
      "li",
      { key: name, class: spent === longest && "longest" },
      h("span.clipped", {}, capitalized(name)),
      h("span.track", {}, h("span", { style: { width: `${(100 * spent) / longest}%` } })),
      h("span.muted", {}, duration(spent)),
      h("span", {}, percent(spent / total, Math.round)),
    );
  return h(
    "ul.stages",
    { "aria-label": "Seconds in each stage, summed over the workers" },
    all.map(row),
  );
}
