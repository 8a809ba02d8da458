// The data of the page that is shown, kept fresh while the tab is visible.
// An answer that comes after the user has moved on is dropped.

import { get } from "./api.js";
import { redraw } from "./screen.js";

const USUAL_SECONDS = 5;
const SUMMARY_SECONDS = 15;
// A hub that is slow to answer is asked less often.
const REST_FOR_EACH_BUSY_SECOND = 4;

export const live = {
  page: null,
  route: null,
  data: null,
  summary: null,
  error: null,
  /** The data is still that of the last filters. */
  isOutdated: false,
  isPaused: false,
  updated: null,
};
let turn = 0;
let timer;
let clockOffset = 0;

/** By the hub's clock, since this machine's may be wrong. */
export function now() {
  return Date.now() + clockOffset;
}

export function show(page, route) {
  const isSameThing = page === live.page && route.id === live.route.id;
  Object.assign(live, { page, route, error: null, isOutdated: isSameThing });
  if (!isSameThing) live.data = null;
  redraw();
  refresh();
}

export function stop() {
  turn++;
  clearTimeout(timer);
  Object.assign(live, { page: null, data: null, summary: null, error: null });
}

export function togglePause() {
  live.isPaused = !live.isPaused;
  redraw();
  refreshIfWatched();
}

export async function refresh() {
  const { page, route } = live;
  if (!page) return;
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const outcome = await Promise.all([page.load(route), freshSummary(page)]).then(
    ([data, summary]) => ({ data, summary, error: null, updated: now() }),
    (error) => ({ error, data: live.isOutdated ? null : live.data }),
  );
  if (mine !== turn) return;
  Object.assign(live, outcome, { isOutdated: false });
  const rest = (performance.now() - began) * REST_FOR_EACH_BUSY_SECOND;
  const usual = 1000 * ((live.data && page.seconds?.(live.data)) || USUAL_SECONDS);
  timer = setTimeout(refreshIfWatched, Math.max(usual, Math.min(rest, 30_000)));
  redraw();
}

async function freshSummary(page) {
  const isRecent = live.summary && now() - new Date(live.summary.now) < SUMMARY_SECONDS * 1000;
  if (isRecent && !page.showsSummary) return live.summary;
  const summary = await get("/summary");
  clockOffset = new Date(summary.now) - Date.now();
  return summary;
}

function refreshIfWatched() {
  if (!live.isPaused && !document.hidden) refresh();
}

document.addEventListener("visibilitychange", refreshIfWatched);
