import { h } from "../core/dom.js";
import { redraw } from "../core/screen.js";
import { session, signIn } from "../core/session.js";
import { notice, sentence } from "../parts/basics.js";
import { checkbox } from "../parts/dialog.js";

export function signInPage() {
  return h(
    "main.sign-in",
    {},
    h(
      "form.card.stack",
      { onsubmit: submit },
      h("h1.brand", {}, h("img", { src: "console/icon.svg", alt: "" }), "blockhaul"),
      // A password manager files the token under this name.
      h("input", { name: "username", value: "token", autocomplete: "username", hidden: true }),
      h(
        "div.field",
        {},
        h("label", { for: "token" }, "Token"),
        h("input", {
          id: "token",
          name: "token",
          type: "password",
          required: true,
          autocomplete: "current-password",
          "aria-describedby": "token-hint",
        }),
        h(
          "p.muted",
          { id: "token-hint" },
          "The hub prints one when it first starts. An admin makes more with ",
          h("code", {}, "blockhaul fleet tokens create"),
          ".",
        ),
      ),
      checkbox("Stay signed in on this browser", { name: "lasting" }),
      !isSecureContext &&
        notice("warn", "This connection has no TLS, so the network can read your token."),
      h("div", { role: "alert" }, session.notice && notice("bad", session.notice)),
      h("button.button.primary", {}, "Sign in"),
    ),
  );
}

async function submit(event) {
  event.preventDefault();
  const { token, lasting } = event.target.elements;
  try {
    await signIn(token.value.trim(), lasting.checked);
  } catch (error) {
    session.notice =
      error.status === 401
        ? "The hub does not accept this token. It may be mistyped, revoked or expired."
        : sentence(error.message);
    redraw();
    token.select();
  }
}
