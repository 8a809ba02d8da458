import { h } from "../core/dom.js";
import { live } from "../core/live.js";
import { pageHead } from "../parts/basics.js";
import { activeFilters, choices, listing, loadList, searchBox } from "../parts/listing.js";
import { VOLUME_STATES, volumeTable } from "../parts/volumes.js";

export const title = () => "Volumes";
export const load = (route) => loadList("/volumes", route, ["state", "spoke", "policy", "label"]);

export function view(volumes) {
  const list = listing(volumes, {
    controls: [
      searchBox("Search volumes"),
      choices("state", VOLUME_STATES, live.summary.volumes),
      activeFilters("spoke", "policy", "label"),
    ],
    draw: volumeTable,
    empty: {
      icon: "volumes",
      title: "No volumes yet",
      text: "Spokes discover them. Each spoke's own file says where to look.",
    },
  });
  return [pageHead({ title: "Volumes" }), h("div.card", {}, list)];
}
