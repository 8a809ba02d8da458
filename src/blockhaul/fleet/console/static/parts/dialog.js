// One modal dialog at a time. The browser keeps the focus in it, and gives it back afterwards.

import { h, render } from "../core/dom.js";
import { refresh } from "../core/live.js";
import { button, notice, sentence } from "./basics.js";

/** Returns a function that draws it again. The element with `autofocus` gets the focus. */
export function openDialog(view, className = "") {
  closeDialog();
  const dialog = Object.assign(document.createElement("dialog"), { className });
  dialog.setAttribute("aria-labelledby", "dialog-title");
  dialog.onclose = () => {
    dialog.remove();
    if (document.activeElement === document.body)
      document.querySelector("main")?.focus({ preventScroll: true });
  };
  const draw = () => {
    render(dialog, view());
    if (!dialog.contains(document.activeElement)) dialog.querySelector("[autofocus]")?.focus();
  };
  document.body.append(dialog);
  draw();
  dialog.showModal();
  return draw;
}

export function closeDialog() {
  document.querySelector("dialog[open]")?.close();
}

export function dialogTitle(text) {
  return h("h2", { id: "dialog-title" }, text);
}

/**
 * A step is `{ title, body, verb, submit, isDangerous, back, keep }`. `submit` gets the fields, and
 * may return the next step. If it throws, the dialog stays open and says why.
 */
export function openForm(step) {
  let error = null;
  let isBusy = false;

  async function submit(event) {
    event.preventDefault();
    if (isBusy) return;
    const form = event.target;
    [error, isBusy] = [null, true];
    draw();
    try {
      const next = await step.submit(Object.fromEntries(new FormData(form)));
      if (next) step = next;
      else form.closest("dialog").close();
      refresh();
    } catch (failure) {
      error = sentence(failure.message);
    }
    isBusy = false;
    draw();
  }

  function back() {
    [step, error] = [step.back(), null];
    draw();
  }

  const draw = openDialog(() =>
    h(
      "form",
      { key: step.title, onsubmit: submit },
      dialogTitle(step.title),
      step.body,
      h("div", { role: "alert" }, error && notice("bad", error)),
      h(
        "div.actions",
        {},
        step.back && button("Back", back),
        button(step.keep ?? "Cancel", closeDialog, { autofocus: step.isDangerous }),
        h(
          "button.button",
          {
            class: step.isDangerous ? "danger" : "primary",
            autofocus: true,
            "aria-disabled": isBusy,
          },
          step.verb,
        ),
      ),
    ),
  );
}

export function field(label, control, hint) {
  const id = `field-${control.props.name}`;
  const props = { "aria-describedby": hint ? `${id}-hint` : null, ...control.props, id };
  return h(
    "div.field",
    {},
    h("label", { for: id }, label),
    { ...control, props },
    hint && h("p.muted", { id: `${id}-hint` }, hint),
  );
}

export function textInput(name, initial, props) {
  return h("input", {
    name,
    type: "text",
    defaultValue: initial ?? "",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    ...props,
  });
}

export function checkbox(label, props) {
  return h("label.check", {}, h("input", { type: "checkbox", ...props }), label);
}
