import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { live } from "../core/live.js";
import { pageHead } from "../parts/basics.js";
import { jobTable, secondsFor } from "../parts/jobs.js";
import {
  activeFilters,
  choices,
  dropdown,
  listing,
  loadList,
  searchBox,
} from "../parts/listing.js";

const STATES = ["active", "running", "queued", "failed", "succeeded", "cancelled"];
const KINDS = ["backup", "restore", "copy", "prune", "verify", "drill"];

export const showsSummary = true;
export const title = () => "Jobs";
export const seconds = (jobs) => secondsFor(jobs.items);
export const load = (route) =>
  loadList("/jobs", route, ["state", "kind", "spoke", "volume", "policy"]);

export function view(jobs) {
  const list = listing(jobs, {
    controls: [
      searchBox("Search jobs"),
      choices("state", STATES),
      dropdown("kind", KINDS),
      activeFilters("spoke", "volume", "policy"),
    ],
    draw: jobTable,
    empty: {
      icon: "jobs",
      title: "No jobs yet",
      text: "Policies start them on schedule, and an admin can start one from a volume's page.",
    },
  });
  const about = `${number(live.summary.running)} running and ${number(live.summary.queued)} queued, in the whole fleet.`;
  return [pageHead({ title: "Jobs", about }), h("div.card", {}, list)];
}
