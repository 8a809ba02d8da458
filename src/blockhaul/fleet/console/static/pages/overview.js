// What is failing or past its objective, under the fleet in numbers.

import { h } from "../core/dom.js";
import { counted, dateTime, number } from "../core/format.js";
import { live } from "../core/live.js";
import { href } from "../core/route.js";
import { redraw } from "../core/screen.js";
import { isAdmin } from "../core/session.js";
import { card, joined, pageHead, sum, tile, toneOf } from "../parts/basics.js";
import { activeFilters, choices, listing, loadList, searchBox } from "../parts/listing.js";
import { plot, SCALES, shareBar } from "../parts/plot.js";
import { problemTable } from "../parts/problems.js";
import { VOLUME_STATES } from "../parts/volumes.js";

const KINDS = ["damaged", "overdue", "failing", "vanished", "offline", "discovery"];
let chosenHour = null;

export const showsSummary = true;
export const title = () => "Overview";
export const load = (route) => loadList("/problems", route, ["kind", "spoke"], { limit: 25 });

export function view(problems) {
  const { summary } = live;
  const count = sum(Object.values(summary.problems));
  const about = count > 0 && [
    `${counted(count, "problem needs", "problems need")} attention. `,
    unprotected(summary.volumes),
  ];
  const controls = (count > 0 || problems.isFiltered) && [
    searchBox("Search problems"),
    choices("kind", KINDS, summary.problems),
    activeFilters("spoke"),
  ];
  return [
    pageHead({ title: "Overview", about }),
    h(
      "div.tiles.overview",
      {},
      stateTile("volumes", summary.volumes, VOLUME_STATES, "ok", "protected"),
      stateTile("spokes", summary.spokes, ["offline", "online"], "online", "online"),
      jobsTile(summary),
    ),
    card(
      "Needs attention",
      null,
      listing(problems, { controls, draw: problemTable, empty: whyEmpty(summary) }),
    ),
  ];
}

function stateTile(section, counts, states, best, word) {
  const present = states.filter((state) => counts[state] && state !== "gone");
  const total = sum(present.map((state) => counts[state]));
  const entry = (state) =>
    h(
      "li",
      { key: state },
      h(
        "a.plain",
        { href: href(section, null, { state }) },
        h("span.dot", { class: toneOf(state) }),
        `${number(counts[state])} ${state === best ? word : state}`,
      ),
    );
  return tile(
    section === "spokes" ? "Spokes" : "Volumes",
    [number(counts[best] ?? 0), h("small", {}, ` of ${number(total)} ${word}`)],
    shareBar(present.toReversed().map((state) => [toneOf(state), counts[state]])),
    h("ul.legend", {}, present.filter((state) => state !== best).map(entry)),
  );
}

function jobsTile({ hours, running, queued }) {
  const points = hours.map(({ start, succeeded, failed }) => ({
    label: dateTime(start).slice(11),
    text: `${number(succeeded)} succeeded, ${number(failed)} failed`,
    parts: [
      ["bad", failed],
      ["good", succeeded],
    ],
  }));
  const choose = (index) => {
    chosenHour = index;
    redraw();
  };
  const chosen = chosenHour ?? points.length - 1;
  const jobs = (state, count) =>
    h("a.plain", { href: href("jobs", null, { state }) }, `${number(count)} ${state}`);
  const ended = ["succeeded", "failed"].map((state) =>
    jobs(state, sum(hours.map((hour) => hour[state]))),
  );
  const reading =
    chosenHour === null
      ? [joined(ended), " in 24 h"]
      : `From ${points[chosen].label}: ${points[chosen].text}`;
  return h(
    "div.card.tile.with-plot",
    { onpointerleave: () => choose(null) },
    h(
      "div",
      {},
      h("h2", {}, "Jobs"),
      h(
        "div.value",
        {},
        h(
          "a.plain",
          { href: href("jobs", null, { state: "active" }) },
          number(running),
          h("small", {}, ` running, ${number(queued)} queued`),
        ),
      ),
    ),
    h("div.muted.reading", {}, reading),
    plot({
      name: "Jobs that ended in each hour",
      points,
      chosen,
      choose,
      scale: SCALES.count,
      format: number,
    }),
  );
}

function whyEmpty({ spokes, volumes }) {
  if (!spokes.online && !spokes.offline) {
    return {
      icon: "spokes",
      title: "No spoke has enrolled yet",
      text: "A spoke runs the backups of one site. It joins with a one-time token.",
      command: isAdmin() && "blockhaul fleet enrol site-a",
    };
  }
  const text = unprotected(volumes) ?? "No volume is past its objective, and no spoke is offline.";
  return { tone: "good", icon: "check", title: "Nothing is failing", text };
}

function unprotected(volumes) {
  if (!volumes.unprotected) return null;
  const text = `${counted(volumes.unprotected, "volume has", "volumes have")} no policy`;
  return [h("a", { href: href("volumes", null, { state: "unprotected" }) }, text), "."];
}
