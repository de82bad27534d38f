// The overview's buttons for the whole volume: neurons, membranes, and the viewer.

/** @import { Overview, Status } from "./types" */
import { order, showProgress } from "./activity.js";
import { button, duration, element, find } from "./dom.js";

const TITLES = { neurons: "Find neurons", membranes: "Map membranes" };
/** The jobs that this tab has asked for, and whose result it will open. @type {Set<string>} */
const awaited = new Set();

/** @param {string} kind @param {boolean} stop */
async function ask(kind, stop) {
  await order(kind, { stop });
  if (stop) awaited.delete(kind);
  else awaited.add(kind);
}

/** @param {Overview} facts @param {Status} status */
export function showOutputs({ volume, outputs }, { jobs, model }) {
  const [sections, height, width] = volume.shape.map((n) => n.toLocaleString("en"));
  element("volume").textContent = `${volume.name}: ${sections} × ${height} × ${width} px, with ${model}. A job that is stopped continues later.`;
  for (const [kind, title] of Object.entries(TITLES)) {
    const [row, job] = [find(`[data-output=${kind}]`, HTMLElement), jobs[kind]];
    const running = job?.state === "running";
    const start = { textContent: running ? "Stop" : title, disabled: !running && Boolean(outputs[kind]), onclick: () => ask(kind, running) };
    Object.assign(find("button", HTMLButtonElement, row), start);
    showProgress(find("progress", HTMLProgressElement, row), job);
    const left = job?.left_s ? `, ${duration(job.left_s)} left` : "";
    const done = outputs[kind] ? `Saved as ${outputs[kind]}` : "";
    find("span", HTMLElement, row).textContent = running ? `${job.stage || "Starting"}${left}` : done;
    if (job?.state === "done" && awaited.delete(kind)) void ask("view", false);
  }
  Object.assign(button("view"), { disabled: jobs.view?.state === "running", onclick: () => ask("view", false) });

  const link = Object.assign(find("#viewer-link", HTMLAnchorElement), { hidden: !jobs.view?.address });
  if (!jobs.view?.address) return;
  // The server knows itself by another name than a browser at the end of a tunnel does.
  link.href = Object.assign(new URL(jobs.view.address), { hostname: location.hostname }).href;
  if (awaited.delete("view")) link.click();
}
