// One figure of quality, round by round, with its intervals.

/** @import { Metric, Round } from "./types" */
import { make } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [190, 130, 32, 8, 20];

/** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/** @param {Round[]} rounds @param {Metric} metric @param {string} title @param {string} better */
export function chart(rounds, metric, title, better) {
  const ranges = rounds.map((round) => round[`${metric}_interval`]);
  const top = Math.ceil(10 * Math.max(0.1, ...ranges.map((range) => range[1]))) / 10;
  const floor = metric === "dice" ? Math.min(top - 0.1, Math.floor(10 * Math.min(...ranges.map((range) => range[0]))) / 10) : 0;
  const x = (/** @type {number} */ n) => LEFT + ((WIDTH - LEFT) * (n + 0.5)) / rounds.length;
  const y = (/** @type {number} */ value) => TOP + ((HEIGHT - TOP - BOTTOM) * (top - value)) / (top - floor);
  const said = (/** @type {number} */ n) => `${ranges[n][0].toFixed(2)} to ${ranges[n][1].toFixed(2)}`;

  const grid = [floor, (floor + top) / 2, top].flatMap((value) => [
    shape("path", { class: "grid", d: `M${LEFT} ${y(value)}H${WIDTH}` }),
    shape("text", { x: LEFT - 5, y: y(value) + 4, "text-anchor": "end" }, value.toFixed(2)),
  ]);
  const points = rounds.flatMap((round, n) => [
    shape("path", { class: "range", d: `M${x(n)} ${y(ranges[n][0])}V${y(ranges[n][1])}` }, shape("title", {}, said(n))),
    shape("circle", { cx: x(n), cy: y(round[metric]), r: 3.2 }),
    shape("text", { x: x(n), y: HEIGHT - 3, "text-anchor": "middle" }, String(round.round)),
  ]);
  const curve = shape("polyline", { class: "curve", points: rounds.map((round, n) => `${x(n)},${y(round[metric])}`).join(" ") });
  const last = rounds.length - 1;
  const caption = make("figcaption", {}, make("b", {}, `${title} ${rounds[last][metric].toFixed(2)}`), make("div", {}, said(last)), `${better} is better`);
  return make("figure", {}, caption, shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} by round` }, ...grid, curve, ...points));
}
