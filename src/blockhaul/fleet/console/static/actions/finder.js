// Going to any spoke, volume or policy by typing part of its name.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { go, href } from "../core/route.js";
import { badge, sentence } from "../parts/basics.js";
import { closeDialog, openDialog } from "../parts/dialog.js";
import { icon } from "../parts/icons.js";

const OF_EACH = 5;
const TYPING_MILLISECONDS = 120;

async function find(q) {
  const [spokes, volumes, policies] = await Promise.all(
    ["/spokes", "/volumes", "/policies"].map((list) => get(list, { q, limit: OF_EACH })),
  );
  return [
    ...spokes.items.map(({ id, name, state }) => ({
      section: "spokes",
      id,
      name,
      state,
      note: "spoke",
    })),
    ...volumes.items.map(({ id, name, state, spoke_name }) => ({
      section: "volumes",
      id,
      name,
      state,
      note: `volume of ${spoke_name}`,
    })),
    ...policies.items.map(({ id, policy }) => ({
      section: "policies",
      id,
      name: policy.name,
      note: "policy",
    })),
  ].sort((a, b) => (b.name === q) - (a.name === q));
}

export function openFinder() {
  let found = [];
  let chosen = 0;
  let note = "Type part of a name.";
  let searching = Promise.resolve();

  function search({ target }) {
    const q = target.value.trim();
    const isCurrent = () => q === target.value.trim();
    searching = new Promise((resolve) => setTimeout(resolve, TYPING_MILLISECONDS)).then(
      async () => {
        if (!isCurrent()) return;
        const answer = await (q ? find(q) : Promise.resolve([])).catch((error) => error);
        if (!isCurrent()) return;
        [found, chosen] = [answer instanceof Error ? [] : answer, 0];
        note =
          answer instanceof Error
            ? sentence(answer.message)
            : !q
              ? "Type part of a name."
              : found.length
                ? ""
                : "Nothing has that name.";
        draw();
      },
    );
  }

  function open({ section, id }) {
    closeDialog();
    go(href(section, id));
  }

  async function steer(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && found.length) {
      event.preventDefault();
      chosen = (chosen + step + found.length) % found.length;
      draw();
      document.getElementById(`found-${chosen}`).scrollIntoView({ block: "nearest" });
    } else if (event.key === "Enter") {
      event.preventDefault();
      await searching; // or quick typing would open a match for fewer letters
      if (found[chosen] && event.target.isConnected) open(found[chosen]);
    }
  }

  const option = (item, index) =>
    h(
      "li",
      {
        id: `found-${index}`,
        role: "option",
        "aria-selected": index === chosen,
        onclick: () => open(item),
      },
      icon(item.section),
      h("strong.clipped", {}, item.name),
      h("span.muted.clipped", {}, item.note),
      item.state && badge(item.state),
    );
  const combobox = () => ({
    role: "combobox",
    "aria-labelledby": "dialog-title",
    "aria-controls": "found",
    "aria-expanded": found.length > 0,
    "aria-activedescendant": found.length ? `found-${chosen}` : null,
  });
  const draw = openDialog(
    () => [
      h("h2.unseen", { id: "dialog-title" }, "Find a spoke, a volume or a policy"),
      h("input", {
        ...combobox(),
        type: "text",
        placeholder: "Find a spoke, a volume or a policy",
        maxlength: 200,
        autocomplete: "off",
        autofocus: true,
        oninput: search,
        onkeydown: steer,
      }),
      h(
        "ul",
        { id: "found", role: "listbox", "aria-label": "Matches", hidden: !found.length },
        found.map(option),
      ),
      h("p.muted", { role: "status" }, note),
    ],
    "finder",
  );
}
