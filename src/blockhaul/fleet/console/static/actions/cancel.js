import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { isAdmin } from "../core/session.js";
import { button } from "../parts/basics.js";
import { openForm } from "../parts/dialog.js";
import { toast } from "../parts/toasts.js";

export function cancelButton(job, look) {
  const props = { class: look, "data-key": "c", "aria-label": `Cancel the ${subject(job)}` };
  return isAdmin() && !job.cancelling && button("Cancel", () => confirm(job), props);
}

function subject(job) {
  return `${job.kind} of ${job.volume_name ?? job.task.repository} on ${job.spoke_name}`;
}

function confirm(job) {
  const left =
    job.kind === "restore"
      ? "If it has begun to write, its target is left partly restored."
      : "Every snapshot that exists stays whole.";
  openForm({
    title: "Cancel this job?",
    body: h(
      "p",
      {},
      "The ",
      h("strong", {}, subject(job)),
      ` stops, and is not tried again. ${left}`,
    ),
    verb: "Cancel the job",
    keep: "Let it run",
    isDangerous: true,
    async submit() {
      const { state } = await send("POST", path`/jobs/${job.id}/cancel`);
      toast(
        { running: "The spoke is told to stop the job.", cancelled: "The job is cancelled." }[
          state
        ] ?? `The job had already ${state}.`,
      );
    },
  });
}
