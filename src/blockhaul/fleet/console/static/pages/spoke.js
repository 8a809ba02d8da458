import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { href } from "../core/route.js";
import {
  card,
  emptyState,
  exactly,
  facts,
  joined,
  labels,
  notice,
  pageHead,
} from "../parts/basics.js";
import { jobTable, secondsFor } from "../parts/jobs.js";
import { problemTable } from "../parts/problems.js";
import { volumeTable } from "../parts/volumes.js";

const SHOWN = 10;

export const title = (data) => data?.spoke.name ?? "Spoke";
export const seconds = ({ jobs }) => secondsFor(jobs.items);

export async function load({ id }) {
  const lists = ["/problems", "/volumes", "/jobs"].map((list) =>
    get(list, { spoke: id, limit: SHOWN }),
  );
  const [spoke, problems, volumes, jobs] = await Promise.all([get(path`/spokes/${id}`), ...lists]);
  return { spoke, problems, volumes, jobs };
}

export function view({ spoke, problems, volumes, jobs }) {
  const all = (section, list, noun = section) =>
    list.next &&
    h(
      "a",
      { href: href(section, null, { spoke: spoke.name }) },
      `All its ${noun} (${number(list.total)})`,
    );
  const noVolumes = {
    icon: "volumes",
    title: "It has found no volumes",
    text: "The spoke's own file says which sources to look for.",
  };
  return [
    pageHead({ title: spoke.name, state: spoke.state, about: labels("spokes", spoke.labels) }),
    spoke.max_jobs === 0 && notice("warn", "An admin holds its jobs back, so none starts."),
    problems.total > 0 &&
      card(
        "Needs attention",
        all("overview", problems, "problems"),
        problemTable(problems.items, ["Spoke"]),
      ),
    h(
      "div.figures",
      {},
      card("Details", null, details(spoke)),
      card("What its file allows", null, allowed(spoke)),
    ),
    card(
      "Volumes",
      all("volumes", volumes),
      volumes.total ? volumeTable(volumes.items, ["Spoke"]) : emptyState(noVolumes),
    ),
    card(
      "Jobs",
      all("jobs", jobs),
      jobs.total
        ? jobTable(jobs.items, { omit: ["Spoke"] })
        : emptyState({ icon: "jobs", title: "No jobs yet" }),
    ),
  ];
}

function details(spoke) {
  const limit = Math.min(spoke.slots, spoke.max_jobs ?? Infinity);
  return facts({
    Host: spoke.host,
    Version: spoke.version,
    "Last seen": exactly(spoke.last_seen),
    Enrolled: exactly(spoke.enrolled),
    Jobs: `${number(spoke.running)} running of at most ${limit}, ${number(spoke.queued)} queued`,
  });
}

function allowed(spoke) {
  const codes = (texts) => joined(texts.map((text) => h("code", {}, text))) ?? "none";
  const repository = ({ name, location }) =>
    h("div", {}, `${name} `, h("code.muted", {}, location));
  return facts({
    Repositories: spoke.repositories.length ? spoke.repositories.map(repository) : "none",
    "Kinds of job": spoke.kinds.join(", ") || "none",
    "Restore targets": codes(spoke.targets),
    Commands: codes(spoke.commands),
  });
}
