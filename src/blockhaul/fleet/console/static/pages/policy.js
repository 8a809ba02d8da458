import { openPolicyRun } from "../actions/start.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { counted, number } from "../core/format.js";
import { href } from "../core/route.js";
import { isAdmin } from "../core/session.js";
import { button, card, emptyState, exactly, facts, joined, pageHead } from "../parts/basics.js";
import { jobTable, secondsFor } from "../parts/jobs.js";
import { volumeTable } from "../parts/volumes.js";

const SHOWN = 10;

export const title = (data) => data?.status.policy.name ?? "Policy";
export const seconds = ({ jobs }) => secondsFor(jobs.items);

export async function load({ id }) {
  const status = await get(path`/policies/${id}`);
  const [volumes, jobs] = await Promise.all(
    ["/volumes", "/jobs"].map((list) => get(list, { policy: status.policy.name, limit: SHOWN })),
  );
  return { status, volumes, jobs };
}

export function view({ status, volumes, jobs }) {
  const { policy } = status;
  const all = (section, list) =>
    list.next &&
    h(
      "a",
      { href: href(section, null, { policy: policy.name }) },
      `All its ${section} (${number(list.total)})`,
    );
  const run =
    isAdmin() &&
    status.volumes > 0 &&
    button("Back up now", () => openPolicyRun(status), { class: "primary", "data-key": "b" });
  const noVolumes = {
    icon: "volumes",
    title: "It chooses no volume",
    text: "Compare what it selects with the spokes' labels and sources.",
  };
  return [
    pageHead({
      title: policy.name,
      state: policy.paused && "paused",
      about: `The policy of ${counted(status.volumes, "volume")}.`,
      actions: run,
    }),
    h(
      "div.figures",
      {},
      card("What and when", null, timing(status)),
      card("Where and how long", null, keeping(policy)),
    ),
    card(
      "Volumes",
      all("volumes", volumes),
      volumes.total ? volumeTable(volumes.items) : emptyState(noVolumes),
    ),
    card(
      "Jobs",
      all("jobs", jobs),
      jobs.total ? jobTable(jobs.items) : emptyState({ icon: "jobs", title: "No jobs yet" }),
    ),
  ];
}

function codes(texts) {
  return joined(texts.map((text) => h("code", {}, text)));
}

/** The keys of a table that are set, spelled as in the file. */
function settings(table) {
  return Object.entries(table ?? {})
    .filter(([, value]) => value)
    .map((pair) => pair.join(" "))
    .join(", ");
}

function scheduled({ schedule, ...rest }) {
  return [codes([schedule]), settings(rest) && ` · ${settings(rest)}`];
}

function timing({ policy, next_run }) {
  const { select } = policy;
  const pairs = (labels) => codes(Object.entries(labels).map((pair) => pair.join("=")));
  return facts({
    Spokes: codes(select.spokes),
    "Spoke labels": pairs(select["spoke-labels"]),
    Sources: codes(select.sources) ?? "all",
    Labels: pairs(select.labels),
    Except: codes(select.exclude),
    Schedule: [codes([policy.schedule]), ` · ${policy["time-zone"]}`],
    Jitter: policy.jitter !== "0" && policy.jitter,
    Window: policy.window,
    "Next run": !policy.paused && exactly(next_run),
    Objective: policy.objective ?? "none",
    Retries: settings(policy.retry),
    "Command before": policy["pre-command"],
    "Command after": policy["post-command"],
  });
}

function keeping(policy) {
  return facts({
    Repository: policy.repository,
    Keep: settings(policy.keep) || "everything",
    Prune: policy.keep && scheduled(policy.prune),
    Copy: policy.copy && [
      `to ${policy.copy.to}`,
      policy.copy.keep && ` · keep ${settings(policy.copy.keep)}`,
    ],
    Verify: policy.verify ? scheduled(policy.verify) : "never",
    Drill: policy.drill ? scheduled(policy.drill) : "never",
    Limits: settings(policy.limits) || "none",
    Tags: policy.tags.join(", "),
  });
}
