// Calls to the server. All addresses are relative, and so carry the token.

const PATIENCE_MS = 15000;

/** The server has understood, and says no. To ask again would change nothing. */
export class Refusal extends Error {}

export function randomTag() {
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");
}

/** Who sits at this tab. */
export const visitor = {
  tab: randomTag(),
  name: localStorage.getItem("name") ?? `Guest ${randomTag().slice(0, 4)}`,
};

/**
 * @template T
 * @param {string} path
 * @param {object} body
 * @returns {Promise<T>}
 */
export async function post(path, body) {
  const options = { method: "POST", body: JSON.stringify(body), signal: AbortSignal.timeout(PATIENCE_MS) };
  let response, text;
  try {
    response = await fetch(`api/${path}`, { ...options, headers: { "Content-Type": "application/json" } });
    text = await response.text();
  } catch (cause) {
    throw new Error("The server cannot be reached. Is macs-deploy still running?", { cause });
  }
  if (response.ok) return JSON.parse(text);
  const message = response.headers.get("Content-Type") === "application/json" ? JSON.parse(text).error : text;
  throw [400, 413, 422].includes(response.status) ? new Refusal(message) : new Error(message);
}

export const messageOf = (/** @type {unknown} */ error) => (error instanceof Error ? error.message : String(error));
export const pause = (/** @type {number} */ ms) => new Promise((done) => setTimeout(done, ms));
