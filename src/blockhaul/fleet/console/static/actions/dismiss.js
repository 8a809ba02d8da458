import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { button, notice } from "../parts/basics.js";
import { openForm } from "../parts/dialog.js";
import { toast } from "../parts/toasts.js";

// The other kinds describe the present, and go when it changes.
const DISMISSIBLE = ["damaged", "failing", "vanished"];

export function dismissButton(problem) {
  const subject = problem.volume_name ?? problem.spoke_name;
  const props = {
    class: "small",
    "data-key": "x",
    "aria-label": `Dismiss the problem of ${subject}`,
  };
  return (
    DISMISSIBLE.includes(problem.kind) && button("Dismiss", () => confirm(problem, subject), props)
  );
}

function confirm(problem, subject) {
  openForm({
    title: `Dismiss this problem of ${subject}?`,
    body: [
      notice("warn", problem.message),
      h("p", {}, "That mends nothing. It is listed again if it happens again."),
    ],
    verb: "Dismiss",
    async submit() {
      await send("DELETE", path`/problems/${problem.id}`);
      toast("The problem is dismissed.");
    },
  });
}
