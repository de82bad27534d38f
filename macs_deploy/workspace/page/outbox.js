// Edits on their way to the server. Each stays in the browser's storage until it has been saved,
// and so outlasts a reload, a dropped connection and a restart of the server.

/** @import { Deed, Outcome } from "./types" */
import { alertOn } from "./alerts.js";
import { messageOf, pause, post, Refusal } from "./api.js";
import { counted } from "./dom.js";

const RETRY_MS = 700;
const PREFIX = `unsent ${location.pathname} `;

export class Outbox {
  /** @type {{slot: string, deed: Deed}[]} */
  #waiting = [];
  #count = 0;
  #sending = Promise.resolve();
  #onOutcome;
  stuck = false;

  /** @param {(deed: Deed, outcome: Outcome | null) => Promise<void> | void} onOutcome null if it is not saved */
  constructor(onOutcome) {
    this.#onOutcome = onOutcome;
    // If another tab is sending these too, the server counts each once.
    for (const slot of Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).sort()) {
      this.#queue(slot, JSON.parse(localStorage.getItem(slot) ?? ""));
    }
    addEventListener("beforeunload", (event) => this.stuck && event.preventDefault());
  }

  get deeds() {
    return this.#waiting.map((item) => item.deed);
  }

  /** Resolves when all that is waiting now has been dealt with. */
  get sent() {
    return this.#sending;
  }

  /** @param {Deed} deed */
  add(deed) {
    const slot = `${PREFIX}${Date.now()} ${String(this.#count++).padStart(6, "0")} ${deed.entry.id}`;
    this.#queue(slot, deed);
    localStorage.setItem(slot, JSON.stringify(deed));
  }

  /** @param {string} slot @param {Deed} deed */
  #queue(slot, deed) {
    this.#waiting.push({ slot, deed });
    this.#sending = this.#sending
      .then(async () => {
        const outcome = await this.#deliver(deed);
        localStorage.removeItem(slot);
        this.#waiting.shift();
        this.stuck = false;
        alertOn("saving", "");
        await this.#onOutcome(deed, outcome);
      })
      .catch((error) => alertOn("page", messageOf(error), { closable: true }));
  }

  /** @param {Deed} deed @returns {Promise<Outcome | null>} */
  async #deliver(deed) {
    for (;;) {
      try {
        return await post("act", deed);
      } catch (error) {
        if (error instanceof Refusal) {
          alertOn("refused", `An edit was refused. ${error.message}`, { closable: true });
          return null;
        }
        const edits = counted(this.#waiting.length, "edit is", "edits are");
        alertOn("saving", `${edits} not saved yet, but kept in this browser. ${messageOf(error)}`);
        this.stuck = true;
        await this.#onOutcome(deed, null);
        await pause(RETRY_MS);
      }
    }
  }
}
