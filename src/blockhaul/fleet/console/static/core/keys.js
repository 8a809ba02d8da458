// Shortcuts. Each one acts through a link or a button that is on the page, which `data-key` names.
// So a key can do nothing that the pointer cannot, and what a viewer does not see has no key.

import { setting } from "./settings.js";

let lastWasG = false;

export function listenForKeys() {
  document.addEventListener("keydown", (event) => {
    if (!event.defaultPrevented && !event.isComposing && handle(event)) event.preventDefault();
  });
}

function handle(event) {
  const { key, target } = event;
  if (document.querySelector("dialog[open]")) return false;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) return key === "k" && press("f");
  if (event.altKey && !event.ctrlKey && /^(\w|Arrow\w+)$/.test(key)) return false; // the browser's
  if (target.matches("input[type=search]")) return key === "ArrowDown" && moveAmongRows(1);
  if (target.matches("input, select, textarea")) return false;
  if (target.closest("[data-row]") && (key === "ArrowDown" || key === "ArrowUp")) {
    return moveAmongRows(key === "ArrowDown" ? 1 : -1);
  }
  return key.length === 1 && setting("shortcuts") !== "off" && handleLetter(key);
}

function handleLetter(key) {
  const isInChord = lastWasG;
  lastWasG = key === "g" && !isInChord;
  if (isInChord) return press(`g ${key}`);
  if (key === "j" || key === "k") return moveAmongRows(key === "j" ? 1 : -1);
  if (key === "/") return press("/") || press("f");
  return press(key);
}

function press(key) {
  const holders = [...document.querySelectorAll("[data-key]")].filter(
    (each) => each.dataset.key === key,
  );
  const row = document.activeElement.closest("[data-row]");
  const holder =
    holders.find((each) => row?.contains(each)) ??
    holders.find((each) => !each.closest("[data-row]"));
  if (holder?.matches("input")) {
    holder.focus();
    holder.select();
  } else {
    holder?.click();
  }
  return Boolean(holder);
}

export function rows() {
  return [...document.querySelectorAll("main [data-row]")];
}

export function focusRow(row, options) {
  const target = row?.querySelector("a, button");
  target?.focus(options);
  return Boolean(target);
}

function moveAmongRows(step) {
  const all = rows().filter((row) => row.querySelector("a, button"));
  const at = all.indexOf(document.activeElement.closest("[data-row]"));
  return focusRow(all[at < 0 ? 0 : at + step]) || at >= 0;
}
