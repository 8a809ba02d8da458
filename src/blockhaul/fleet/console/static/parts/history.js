// The plots of a volume's backups. They share one cursor, which stays on its job as new ones come.

import { h } from "../core/dom.js";
import { dateTime, duration, percent, size } from "../core/format.js";
import { redraw } from "../core/screen.js";
import { link } from "./basics.js";
import { plot, SCALES } from "./plot.js";
import { stages } from "./stages.js";

const MEASURES = [
  { name: "Size", of: (result) => result.size, scale: SCALES.bytes, format: size, asArea: true },
  {
    name: "Change",
    of: (result) => result.bytes_new,
    scale: SCALES.bytes,
    format: size,
    note: changeNote,
  },
  {
    name: "Duration",
    of: (result) => result.seconds,
    scale: SCALES.seconds,
    format: duration,
    note: rateNote,
  },
];
let chosenJob = null;

/** `backups` have ended, and the oldest is first. */
export function historyPlots(backups) {
  const found = backups.findIndex((job) => job.id === chosenJob);
  const chosen =
    found < 0
      ? Math.max(
          0,
          backups.findLastIndex((job) => job.result),
        )
      : found;
  const job = backups[chosen];
  const choose = (index) => {
    chosenJob = backups[index].id;
    redraw();
  };
  const figure = (measure) => {
    const points = backups.map((each) => point(each, measure));
    const note = job.result && measure.note?.(job.result);
    const reading = [
      h("strong", {}, points[chosen].text),
      note && h("span.muted", {}, ` · ${note}`),
    ];
    return panel(measure.name, reading, plot({ ...measure, points, chosen, choose }));
  };
  const spent = job.result
    ? stages(job.result.stages)
    : h("p.toned.bad", {}, job.error ?? `It was ${job.state}.`);
  return h(
    "div.figures",
    {},
    MEASURES.map(figure),
    panel("Where the time went", link("jobs", job.id, `Backup of ${label(job)}`), spent),
  );
}

function panel(name, reading, content) {
  return h(
    "section.card.figure",
    {},
    h("div.card-head", {}, h("h2", {}, name), h("span", {}, reading)),
    content,
  );
}

function label(job) {
  return dateTime(job.result?.time ?? job.finished);
}

function point(job, { of, format }) {
  const value = job.result && of(job.result);
  const text =
    job.state !== "succeeded" ? job.state : value == null ? "not reported" : format(value);
  return {
    label: label(job),
    text,
    parts: [["busy", value ?? 0]],
    isFailure: job.state !== "succeeded",
  };
}

function changeNote({ bytes_new, bytes_uploaded, size: whole }) {
  return [
    whole && bytes_new != null && `${percent(bytes_new / whole)} of it`,
    bytes_uploaded != null && `${size(bytes_uploaded)} uploaded`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function rateNote({ bytes_read, seconds }) {
  return bytes_read > 0 && seconds > 0 && `read at ${size(bytes_read / seconds)}/s`;
}
