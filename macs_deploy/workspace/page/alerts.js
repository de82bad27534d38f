// Messages: those that stay at the top until their cause is gone, and brief ones over the patch.

import { element, make } from "./dom.js";

const TOAST_MS = 4000;
/** @type {Map<string, {text: string, node: HTMLElement}>} */
const shown = new Map();
let toastTimer = 0;

/**
 * Each `topic` has one alert at a time, and an empty `text` clears it.
 * @param {string} topic
 * @param {string} text
 * @param {{failure?: boolean, closable?: boolean, retry?: () => void}} [options]
 */
export function alertOn(topic, text, { failure = true, closable = false, retry } = {}) {
  if (shown.get(topic)?.text === text) return;
  shown.get(topic)?.node.remove();
  const node = make("div", { className: failure ? "failure" : "" }, make("span", {}, text));
  if (retry) node.append(make("button", { onclick: retry }, "Try again"));
  if (closable) node.append(make("button", { onclick: () => node.remove() }, "Close"));
  if (text) element("alerts").append(node);
  shown.set(topic, { text, node });
}

/** @param {string} text */
export function toast(text) {
  const node = Object.assign(element("toast"), { textContent: text, hidden: !text });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (node.hidden = true), TOAST_MS);
}
