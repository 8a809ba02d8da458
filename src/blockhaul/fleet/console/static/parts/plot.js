// A plot with one slot for each point. The pointer or the arrow keys choose a point, whose values
// the caption gives. To assistive technology it is a slider that reads them out.

import { h } from "../core/dom.js";
import { sum } from "./basics.js";

const HEIGHT = 100;
const COUNTS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((unit) =>
  [2, 4, 6, 10].map((step) => step * unit),
);
/** Round values for the top of an axis. The half of each is round too. */
export const SCALES = {
  count: COUNTS,
  bytes: Array.from({ length: 7 }, (_, unit) =>
    [2, 4, 6, 10, 16, 24, 40, 60, 100, 160, 240, 400, 600, 1024].map((step) => step * 1024 ** unit),
  ).flat(),
  seconds: [
    0.1,
    0.2,
    0.5,
    1,
    2,
    4,
    6,
    10,
    20,
    30,
    60,
    ...[2, 4, 6, 10, 20, 30, 40, 60].map((m) => m * 60),
    ...[2, 4, 6, 12, 24, 48, 96, 336].map((hours) => hours * 3600),
  ],
};

/** A point is `{ label, text, parts: [[tone, value], …], isFailure }`. */
export function plot({ name, points, chosen, choose, scale, format, asArea }) {
  const totals = points.map(({ parts }) => sum(parts.map(([, value]) => value)));
  const top = axisTop(totals, scale, !asArea);
  const last = points.length - 1;
  const moves = {
    ArrowLeft: chosen - 1,
    ArrowRight: chosen + 1,
    ArrowDown: chosen - 1,
    ArrowUp: chosen + 1,
    Home: 0,
    End: last,
  };
  const pick = (index) => choose(Math.max(0, Math.min(last, index)));
  const slider = {
    role: "slider",
    tabindex: 0,
    "aria-label": name,
    "aria-valuemin": 0,
    "aria-valuemax": last,
    "aria-valuenow": chosen,
    "aria-valuetext": `${points[chosen].label}: ${points[chosen].text}`,
    onkeydown(event) {
      if (!(event.key in moves) || event.altKey) return;
      event.preventDefault();
      pick(moves[event.key]);
    },
    onpointermove({ clientX, currentTarget }) {
      const { left, width } = currentTarget.getBoundingClientRect();
      const index = Math.floor(((clientX - left) / width) * points.length);
      if (index !== chosen) pick(index);
    },
  };
  const ticks = (side, texts) =>
    h(
      "div",
      { class: side, "aria-hidden": true },
      texts.map((text) => h("span", {}, text)),
    );
  return h(
    "div.plot",
    {},
    ticks("values", [
      `${format(top)}${totals.some((total) => total > top) ? "+" : ""}`,
      format(top / 2),
      "0",
    ]),
    h(
      "div.canvas",
      slider,
      h(
        "svg",
        {
          viewBox: `0 0 ${points.length} ${HEIGHT}`,
          preserveAspectRatio: "none",
          "aria-hidden": true,
        },
        h("rect.cursor", { x: chosen, width: 1, height: HEIGHT }),
        [0, HEIGHT / 2, HEIGHT].map((y) => h("line.rule", { x2: points.length, y1: y, y2: y })),
        asArea
          ? area(points, totals, top)
          : points.map((point, index) =>
              bar(point, index, points.length, Math.max(top, totals[index]), totals[index] > top),
            ),
      ),
    ),
    ticks("labels", last ? [points[0].label, points[last].label] : [points[0].label]),
  );
}

/** A first, full backup would flatten all the others. So the few bars that tower are cut off. */
function axisTop(totals, scale, mayCut) {
  const sorted = totals.filter(Boolean).sort((a, b) => b - a);
  const usual = sorted[Math.ceil(sorted.length / 12)];
  const kept = mayCut && sorted.length > 3 ? sorted.find((total) => total <= 4 * usual) : sorted[0];
  return scale.find((step) => step >= (kept ?? 0)) ?? kept;
}

function bar({ parts, isFailure }, index, count, top, isCut) {
  const width = Math.min(0.72, count / 20);
  const place = { x: index + (1 - width) / 2, width };
  if (isFailure) return h("rect.bar.bad", { ...place, y: HEIGHT - 5, height: 5 });
  let y = HEIGHT;
  const pieces = parts.map(([tone, value]) => {
    const height = value && Math.max(tone === "bad" ? 6 : 1, (value / top) * HEIGHT);
    y -= height;
    return h("rect.bar", { class: tone, ...place, y, height });
  });
  return [pieces, isCut && h("rect.cut", { ...place, y: 7, height: 3 })];
}

/** Steps, which carry on level through the points that have no value. */
function area(points, totals, top) {
  const known = totals
    .map((total, index) => [index, HEIGHT - (total / top) * HEIGHT])
    .filter(([index]) => !points[index].isFailure);
  if (!known.length) return null;
  const line = `M${known[0].join(" ")}${known.map(([x, y]) => `H${x}V${y}`).join("")}H${points.length}`;
  return [h("path.area", { d: `${line}V${HEIGHT}H${known[0][0]}z` }), h("path.line", { d: line })];
}

/** Shares of a whole, as `[[tone, value], …]`. The numbers must stand beside it as text. */
export function shareBar(parts) {
  const piece = ([tone, value]) =>
    value > 0 && h("span", { class: tone, style: { "flex-grow": value } });
  return h("div.shares", {}, parts.map(piece));
}
