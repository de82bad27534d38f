// What the machine is doing: the line in the header, and failures with their causes.

/** @import { Job, Status } from "./types" */
import { alertOn } from "./alerts.js";
import { messageOf, post } from "./api.js";
import { button, counted, element, find } from "./dom.js";

/** What each job is called while it runs, the most important first. @type {Record<string, string>} */
const DOING = {
  learn: "Learning", rank: "Finding new patches", neurons: "Finding neurons", membranes: "Mapping membranes",
  measure: "Measuring the model", compare: "Drawing a section", view: "Starting the viewer",
};

/** @param {string} kind @param {{stop?: boolean, section?: number}} [more] */
export async function order(kind, more = {}) {
  try {
    showActivity(await post("job", { kind, ...more }));
    alertOn("order", "");
  } catch (error) {
    alertOn("order", messageOf(error), { closable: true });
  }
}

/** @param {HTMLProgressElement} bar @param {Job | undefined} job */
export function showProgress(bar, job) {
  bar.hidden = job?.state !== "running";
  if (job?.share && job.share < 1) bar.value = job.share;
  else bar.removeAttribute("value");
}

/** @param {Status} status */
export function showActivity(status) {
  const { jobs, unlearnt, cannot_learn } = status;
  document.title = `${status.project} · macs-deploy`;
  element("project").textContent = status.project;
  const running = Object.keys(DOING).map((kind) => jobs[kind]).find((job) => job?.state === "running");
  const more = status.learn_after - unlearnt;
  const next = !cannot_learn && more > 0 ? ` · learns after ${more} more` : "";
  const done = `${counted(status.accepted, "patch", "patches")} done`;
  element("activity-text").textContent = running ? `${DOING[running.kind]}… · ${done}` : done + next;
  showProgress(find("#activity-bar", HTMLProgressElement), running);
  button("learn").disabled = Boolean(cannot_learn) || !unlearnt || jobs.learn?.state === "running";

  alertOn("cannot learn", cannot_learn, { failure: false, closable: true });
  const undone = `The last round made the model worse, so ${status.model} keeps the earlier weights. Check the latest patches in the overview.`;
  alertOn("undone", status.undone && undone, { failure: false, closable: true });
  for (const [kind, doing] of Object.entries(DOING)) {
    const text = jobs[kind]?.state === "failed" ? `${doing} has failed. ${jobs[kind].error}` : "";
    alertOn(kind, text, { closable: true, retry: () => void order(kind) });
  }
}
