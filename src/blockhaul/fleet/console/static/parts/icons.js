// Line icons, on a grid of 16.

import { h } from "../core/dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";
const PATHS = {
  overview: "M1.5 8.5h3l2-5.5 3 10 2-4.5h3",
  spokes: "M2.5 2.5h11v4.25h-11zM2.5 9.25h11v4.25h-11zM5 4.6h.01M5 11.4h.01",
  volumes: "M2.5 4c0-2.7 11-2.7 11 0s-11 2.7-11 0v8c0 2.7 11 2.7 11 0V4M2.5 8c0 2.7 11 2.7 11 0",
  jobs: `${RING}M6.75 5.75v4.5L10.25 8z`,
  policies: "M2.5 3.5h11v10h-11zM2.5 6.75h11M5.5 2v2.5M10.5 2v2.5",
  audit: "M3.5 2h9v12h-9zM6 5.25h4M6 8h4M6 10.75h2",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 0 0 0-9M10.5 10.5l3 3",
  check: `${RING}M5.5 8.25l1.75 1.75 3.25-3.75`,
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5h.01",
  close: "M4.5 4.5l7 7M11.5 4.5l-7 7",
};

export function icon(name) {
  return h(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": true },
    h("path", { d: PATHS[name] }),
  );
}
