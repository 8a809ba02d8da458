// Starts the console, and picks the page for each address.

import { render } from "./core/dom.js";
import { focusRow, listenForKeys, rows } from "./core/keys.js";
import { live, show, stop } from "./core/live.js";
import { currentRoute } from "./core/route.js";
import { drawWith, redraw } from "./core/screen.js";
import { resumeSession, session } from "./core/session.js";
import { pageFor } from "./pages/index.js";
import { signInPage } from "./pages/sign-in.js";
import { closeDialog } from "./parts/dialog.js";
import { applyTheme, shell } from "./parts/shell.js";

const root = document.getElementById("app");
let rowToFocus = null;

function draw() {
  const place = rows().indexOf(document.activeElement.closest("[data-row]"));
  const title = session.identity ? live.page?.title(live.data) : "Sign in";
  document.title = `${title} · blockhaul`;
  render(root, session.identity ? shell() : signInPage());
  if (rowToFocus && live.data) {
    focusRow(rows().find((row) => row.dataset.row === rowToFocus));
    rowToFocus = null;
  } else if (place >= 0 && document.activeElement === document.body) {
    // The row has left the list, as a job does that ends. Its neighbour takes over.
    const neighbour = rows()[Math.min(place, rows().length - 1)];
    if (!focusRow(neighbour, { preventScroll: true })) focusMain();
  }
}

function focusMain() {
  document.querySelector("main").focus({ preventScroll: true });
}

function navigate() {
  closeDialog();
  if (!session.identity) {
    stop();
    redraw();
    document.getElementById("token").focus();
    return;
  }
  const route = currentRoute();
  const page = pageFor(route);
  const isOtherPage = page !== live.page || route.id !== live.route.id;
  const isOtherRows = route.query.after !== live.route?.query.after;
  rowToFocus = null;
  show(page, route);
  if (isOtherPage) {
    rowToFocus = history.state?.row;
    scrollTo(0, 0);
  } else if (isOtherRows) {
    document.querySelector("[data-paged]")?.scrollIntoView({ block: "nearest" });
  }
  if (isOtherPage || document.activeElement === document.body) focusMain();
}

root.addEventListener("click", ({ target }) => {
  const row = target.closest("[data-row] a")?.closest("[data-row]");
  if (row) history.replaceState({ row: row.dataset.row }, ""); // Back returns to it
});
root.addEventListener("focusin", ({ target }) => {
  if (!target.matches("main")) rowToFocus = null;
});
addEventListener("hashchange", navigate);
applyTheme();
drawWith(draw);
listenForKeys();
resumeSession(navigate);
