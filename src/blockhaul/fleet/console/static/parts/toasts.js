// Word that an action worked. It is announced, and never takes the focus.

import { h } from "../core/dom.js";
import { redraw } from "../core/screen.js";
import { icon } from "./icons.js";

const MILLISECONDS = 8000;
let message = null;
let timer;

export function toast(...content) {
  message = content;
  clearTimeout(timer);
  timer = setTimeout(() => {
    message = null;
    redraw();
  }, MILLISECONDS);
  redraw();
}

export function toasts() {
  return h(
    "div.toasts",
    { role: "status" },
    message && h("div.toast.good", {}, icon("check"), h("p", {}, message)),
  );
}
