// The small pieces that pages are made of.

import { h } from "../core/dom.js";
import { capitalized, dateTime, relative } from "../core/format.js";
import { now } from "../core/live.js";
import { href } from "../core/route.js";
import { icon } from "./icons.js";

const TONES = {
  good: ["ok", "online", "succeeded"],
  bad: ["damaged", "overdue", "failed", "refused"],
  warn: ["failing", "vanished", "offline", "discovery", "retrying", "cancelling", "paused"],
  busy: ["running", "waiting"],
};

export const NOTHING = h("span.muted", {}, "–");

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** The hub's messages are written to follow "error: ". */
export function sentence(message) {
  return capitalized(message).replace(/(?<![.?!])$/, ".");
}

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";
}

export function stateName(state) {
  return state === "ok" ? "Protected" : capitalized(state);
}

export function badge(state) {
  return h("span.badge", { class: toneOf(state) }, h("span.dot"), stateName(state));
}

export function link(section, id, text, query) {
  return id == null ? NOTHING : h("a", { href: href(section, id, query), title: text }, text);
}

/** Beside its spoke's name, it need not begin with that again. */
export function volumeLink({ volume, volume_name, spoke_name }) {
  if (volume == null) return NOTHING;
  const prefix = `${spoke_name}:`;
  const text = volume_name.startsWith(prefix) ? volume_name.slice(prefix.length) : volume_name;
  return h("a", { href: href("volumes", volume), title: volume_name }, text || volume_name);
}

export function joined(items, separator = ", ") {
  return items.length ? items.flatMap((item, index) => (index ? [separator, item] : [item])) : null;
}

export function when(time, otherwise = NOTHING) {
  return time
    ? h("time", { datetime: time, title: dateTime(time, true) }, relative(time, now()))
    : otherwise;
}

export function exactly(time) {
  return time && [dateTime(time, true), h("span.muted", {}, ` · ${relative(time, now())}`)];
}

export function button(text, onclick, props) {
  return h("button.button", { type: "button", onclick, ...props }, text);
}

/** Each leads to all of `section` that have it. */
export function labels(section, pairs) {
  const texts = Object.entries(pairs).map(([key, value]) => `${key}=${value}`);
  const chip = (label) =>
    h("a.label", { href: href(section, null, { label }), title: label }, label);
  return texts.length ? h("span.labels", {}, texts.map(chip)) : null;
}

export function pageHead({ title, state, about, actions }) {
  return h(
    "div.head",
    {},
    h(
      "div",
      {},
      h("div.title", {}, h("h1", {}, title), state && badge(state)),
      about && h("p.muted", {}, about),
    ),
    h("div.actions", {}, actions),
  );
}

export function card(title, aside, ...content) {
  return h("section.card", {}, h("div.card-head", {}, h("h2", {}, title), aside), content);
}

export function tile(title, value, note, ...more) {
  return h(
    "div.card.tile",
    {},
    h("h2", {}, title),
    h("div.value", {}, value),
    h("div.muted", {}, note),
    more,
  );
}

/** What has no value is left out. */
export function facts(pairs) {
  const known = Object.entries(pairs).filter(
    ([, value]) => value != null && value !== false && value !== "",
  );
  return h(
    "dl.facts",
    {},
    known.map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value))),
  );
}

export function notice(tone, ...content) {
  return h(
    "div.notice",
    { class: tone },
    icon(tone === "good" ? "check" : "alert"),
    h("p", {}, content),
  );
}

export function emptyState(
  { tone = "idle", icon: name = "search", title, text, command },
  ...more
) {
  return h(
    "div.empty",
    { class: tone },
    icon(name),
    h("strong", {}, title),
    text && h("p.muted", {}, text),
    command && h("code", {}, command),
    more,
  );
}
