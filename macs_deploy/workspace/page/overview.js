// The overview: effort, quality, a section before and after, and every patch.

/** @import { Comparison, Overview, Quality, Status } from "./types" */
import { order } from "./activity.js";
import { chart } from "./charts.js";
import { counted, duration, element, find, input, make } from "./dom.js";

/** @type {Record<string, string>} */
const ADVICE = {
  helped: "Go on. The last round helped, and another is likely to.",
  "probably helped": "Go on. The last round probably helped.",
  unclear: "It cannot be told yet whether the last round helped. More patches will tell.",
  levelled: "You can stop. The last two rounds gained little.",
  "probably harmed": "The last round may have done harm. Check the latest patches below.",
  harmed: "The last round made more mistakes. Check the latest patches below.",
};
const STATES = { open: "To do", started: "Begun", skipped: "Skipped", accepted: "Accepted", changed: "Changed", rejected: "Rejected" };

/** What each part was last drawn from, so that nothing moves under the pointer without need. @type {Map<string, string>} */
const drawn = new Map();

/** @param {string} part @param {unknown} facts */
function hasChanged(part, facts) {
  const before = drawn.get(part);
  return drawn.set(part, JSON.stringify(facts)).get(part) !== before;
}

export function connectOverview() {
  input("wipe").addEventListener("input", () => element("comparison").style.setProperty("--wipe", `${input("wipe").value}%`));
  input("section").addEventListener("change", () => {
    if (input("section").value && input("section").reportValidity()) void order("compare", { section: input("section").valueAsNumber });
  });
  input("bare").addEventListener("change", () => showComparison(JSON.parse(drawn.get("comparison") ?? "null")));
}

/** @param {Overview} facts @param {Status} status @param {(key: string) => void} reopen */
export function showOverview(facts, status, reopen) {
  const seconds = facts.people.reduce((sum, person) => sum + person.seconds, 0);
  const figures = [
    [String(status.accepted), status.accepted === 1 ? "patch accepted" : "patches accepted"],
    [duration(seconds), "spent annotating"],
    [status.accepted ? duration(seconds / status.accepted) : "–", "for each patch"],
    [String(facts.rounds), facts.rounds === 1 ? "round of learning" : "rounds of learning"],
  ];
  element("figures").replaceChildren(...figures.map(([value, name]) => make("div", {}, make("b", {}, value), name)));
  element("people").textContent = facts.people.map((p) => `${p.name}: ${p.accepted} in ${duration(p.seconds)}`).join(" · ");
  if (hasChanged("quality", [facts.quality, facts.rounds])) showQuality(facts.quality, facts.rounds);
  if (hasChanged("comparison", facts.comparison)) showComparison(facts.comparison);
  if (hasChanged("gallery", facts.patches)) showGallery(facts.patches, reopen);
}

/** @param {Quality | null} quality @param {number} rounds */
function showQuality(quality, rounds) {
  const [advice, measured] = [element("advice"), quality?.rounds[quality.rounds.length - 1].round];
  advice.dataset.verdict = (measured === rounds && quality?.verdict) || "";
  advice.textContent =
    !quality ? "It cannot be told yet. Some of the coming patches are checks: they are drawn at random and never learnt, and they measure the model."
    : measured !== rounds ? "The newest model is being measured."
    : ADVICE[quality.verdict ?? ""] ?? "This is the model that you began with. Go on, so that it can learn.";
  const history = quality?.rounds;
  element("charts").replaceChildren(
    ...(history ? [chart(history, "vi_merges", "Merges", "Lower"), chart(history, "vi_splits", "Splits", "Lower"), chart(history, "dice", "Dice", "Higher")] : []),
  );
  element("quality-note").textContent = quality
    ? `By round, on ${counted(quality.patches, "check patch", "check patches")} that no model has learnt from. The bars are ${100 * quality.confidence}% intervals. ` +
      "A merge joins two cells and a split cuts one; 1 would mean that every cell has one. Dice is the overlap with your membranes."
    : "";
}

/** @param {Comparison | null} comparison */
function showComparison(comparison) {
  element("comparison").hidden = !comparison;
  element("comparison-note").textContent = !comparison ? "Drawing a section…" : comparison.whole ? "" : "A part of the section.";
  if (!comparison) return;
  const [{ section, first, last }, bare] = [comparison, input("bare").checked];
  Object.assign(input("section"), { min: first, max: last, value: section });
  element("comparison").classList.toggle("single", bare || comparison.before === comparison.after);
  for (const side of /** @type {const} */ (["before", "after"])) {
    find(`#${side}`, HTMLImageElement).src = `pictures/${bare ? "image" : side}.jpg?${comparison.key}-${section}`;
    element(`${side}-name`).textContent = bare ? "Image" : comparison[side];
  }
}

/** @param {Overview["patches"]} patches @param {(key: string) => void} reopen */
function showGallery(patches, reopen) {
  const touchedFirst = [...patches].sort((a, b) => Number(a.status === "open") - Number(b.status === "open"));
  const cards = touchedFirst.map(({ key, status, owner, audit, z, version }) => {
    const state = make("span", {}, STATES[status] + (audit ? " · check" : ""));
    const image = make("img", { loading: "lazy", src: `thumbnails/${key}.jpg?${version}`, alt: "" });
    const card = make("button", { onclick: () => reopen(key) }, image, state, make("span", {}, owner ?? `Section ${z}`));
    state.dataset.status = status;
    card.dataset.key = key;
    return card;
  });
  element("gallery").replaceChildren(...cards);
}
