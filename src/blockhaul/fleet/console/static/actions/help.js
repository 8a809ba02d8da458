// The list of shortcuts, and the switch that turns them off.

import { h } from "../core/dom.js";
import { isAdmin } from "../core/session.js";
import { remember, setting } from "../core/settings.js";
import { button } from "../parts/basics.js";
import { checkbox, closeDialog, dialogTitle, openDialog } from "../parts/dialog.js";

const FOR_ALL = [
  ["f", "Find anything; also Ctrl+K"],
  ["/", "Search this list"],
  ["j k", "Next and previous row"],
  ["Enter", "Open the row"],
  ["[ ]", "Previous and next page"],
  ["← →", "Move through a plot"],
  ["p", "Pause or resume updates"],
  ["g o", "Go to the overview"],
  ["g s", "Go to spokes"],
  ["g v", "Go to volumes"],
  ["g j", "Go to jobs"],
  ["g p", "Go to policies"],
];
const FOR_ADMINS = [
  ["g a", "Go to the audit log"],
  ["b", "Back up the volume"],
  ["r", "Restore the volume"],
  ["d", "Drill the volume"],
  ["c", "Cancel the job"],
  ["x", "Dismiss the problem"],
];

export function openHelp() {
  const row = ([keys, meaning]) =>
    h(
      "div",
      {},
      h(
        "dt",
        {},
        keys.split(" ").map((key) => h("kbd", {}, key)),
      ),
      h("dd", {}, meaning),
    );
  const toggle = ({ target }) => remember("shortcuts", target.checked ? null : "off");
  openDialog(
    () =>
      h(
        "div.stack",
        {},
        dialogTitle("Shortcuts"),
        h("dl.shortcuts", {}, [...FOR_ALL, ...(isAdmin() ? FOR_ADMINS : [])].map(row)),
        checkbox("Use the shortcuts that are single letters", {
          defaultChecked: setting("shortcuts") !== "off",
          onchange: toggle,
        }),
        h("div.actions", {}, button("Close", closeDialog, { autofocus: true })),
      ),
    "wide",
  );
}
