// What surrounds every page: navigation, how fresh the data is, and the loading and error states.

import { openFinder } from "../actions/finder.js";
import { openHelp } from "../actions/help.js";
import { h } from "../core/dom.js";
import { capitalized, dateTime, number } from "../core/format.js";
import { live, refresh, togglePause } from "../core/live.js";
import { href } from "../core/route.js";
import { redraw } from "../core/screen.js";
import { isAdmin, session, signOut } from "../core/session.js";
import { remember, setting } from "../core/settings.js";
import { button, emptyState, sentence, sum } from "./basics.js";
import { icon } from "./icons.js";
import { toasts } from "./toasts.js";

const SECTIONS = ["overview", "spokes", "volumes", "jobs", "policies"];
const THEMES = ["auto", "light", "dark"];

export function shell() {
  const { page, route, data, isOutdated } = live;
  const skip = () => document.querySelector("main").focus();
  return h(
    "div.shell",
    {},
    h(
      "header.sidebar",
      {},
      h("button.skip", { type: "button", onclick: skip }, "Skip to the page"),
      h("a.brand", { href: href("") }, h("img", { src: "console/icon.svg", alt: "" }), "blockhaul"),
      h(
        "button.find",
        { type: "button", "data-key": "f", onclick: openFinder },
        icon("search"),
        "Find",
        h("kbd", { "aria-hidden": true }, "f"),
      ),
      h(
        "nav",
        { "aria-label": "Sections" },
        [...SECTIONS, ...(isAdmin() ? ["audit"] : [])].map(sectionLink),
      ),
      sidebarFoot(),
    ),
    h(
      "main",
      {
        tabindex: -1,
        key: `${route.section}/${route.id}`,
        "aria-busy": isOutdated || (!data && !live.error),
      },
      data && live.error && staleNotice(),
      data
        ? page.view(data, route)
        : [h("h1", {}, page.title(null)), live.error ? failure() : loading()],
    ),
    toasts(),
  );
}

function sectionLink(section) {
  const isCurrent = (live.route.section || "overview") === section;
  const problems =
    section === "overview" && live.summary && sum(Object.values(live.summary.problems));
  return h(
    "a",
    {
      href: href(section),
      "data-key": `g ${section[0]}`,
      "aria-current": isCurrent ? "page" : null,
    },
    icon(section),
    capitalized(section),
    problems > 0 && h("span.count.bad", {}, number(problems), h("span.unseen", {}, " problems")),
  );
}

function sidebarFoot() {
  const [tone, state] = live.isPaused
    ? ["idle", "Paused"]
    : isCutOff()
      ? ["bad", "Reconnecting"]
      : ["good", "Live"];
  const { name, role, version } = session.identity;
  const item = (props, ...content) => h("button", { type: "button", ...props }, content);
  return h(
    "div.foot",
    {},
    item(
      { onclick: togglePause, "data-key": "p", title: "Pause or resume updates" },
      h("span.dot", { class: tone }),
      state,
    ),
    item({ onclick: nextTheme }, `Theme: ${theme()}`),
    item(
      { onclick: openHelp, "data-key": "?" },
      "Shortcuts",
      h("kbd", { "aria-hidden": true }, "?"),
    ),
    h(
      "div.who",
      {},
      h("strong", { title: name }, name),
      h("span.muted", {}, `${role} · hub ${version}`),
    ),
    item({ onclick: () => signOut() }, "Sign out"),
  );
}

function isCutOff() {
  return live.error && (live.error.status === 0 || live.error.status >= 500);
}

function theme() {
  return THEMES.find((each) => each === setting("theme")) ?? "auto";
}

function nextTheme() {
  remember("theme", THEMES[(THEMES.indexOf(theme()) + 1) % THEMES.length]);
  applyTheme();
  redraw();
}

export function applyTheme() {
  document.documentElement.dataset.theme = theme();
}

function loading() {
  const bars = Array.from({ length: 6 }, () => h("div"));
  return h("div.card.loading", { role: "status" }, h("span.unseen", {}, "Loading"), bars);
}

function staleNotice() {
  const age = `This is how things stood at ${dateTime(live.updated, true)}.`;
  return h(
    "div.notice.warn",
    { role: "alert" },
    icon("alert"),
    h("p", {}, `${sentence(live.error.message)} ${age}`),
    button("Try now", refresh),
  );
}

function failure() {
  const { status, message } = live.error;
  const title = { 403: "This page is for admins", 404: "Not found", 422: "This link is not valid" }[
    status
  ];
  const start = href(status === 403 ? "" : live.route.section);
  const wayOut = title ? h("a.button", { href: start }, "Start over") : button("Try now", refresh);
  return h(
    "div.card",
    { role: "alert" },
    emptyState(
      {
        tone: "bad",
        icon: "alert",
        title: title ?? "This page could not be loaded",
        text: sentence(message),
      },
      wayOut,
    ),
  );
}
