// Finding and making elements. Text only ever goes in as text.

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @param {ParentNode} [within]
 */
export function find(selector, kind, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof kind)) throw new Error(`The page lacks ${selector}.`);
  return found;
}

export const element = (/** @type {string} */ id) => find(`#${id}`, HTMLElement);
export const button = (/** @type {string} */ id) => find(`#${id}`, HTMLButtonElement);
export const input = (/** @type {string} */ id) => find(`#${id}`, HTMLInputElement);

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]>} properties
 * @param {(Node | string)[]} children
 */
export function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * Buttons with a `data-NAME`, of which one is pressed. Returns a function that presses one.
 * @param {string} name
 * @param {(value: string) => void} onChoice
 */
export function choice(name, onChoice) {
  const buttons = [...document.querySelectorAll(`[data-${name}]`)];
  const choose = (/** @type {string} */ value) => {
    for (const each of buttons) each.ariaPressed = String(each.getAttribute(`data-${name}`) === value);
    onChoice(value);
  };
  for (const each of buttons) each.addEventListener("click", () => choose(each.getAttribute(`data-${name}`) ?? ""));
  return choose;
}

/** @param {number} count @param {string} one @param {string} many */
export const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;

/** @param {number} seconds */
export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 60) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
