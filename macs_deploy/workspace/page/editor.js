// Which patch is open, and what happens to it.

/** @import { Action, Deed, Outcome, Patch, Status, Stroke } from "./types" */
import { alertOn, toast } from "./alerts.js";
import { messageOf, post, randomTag, visitor } from "./api.js";
import { button, element } from "./dom.js";
import { Layers } from "./layers.js";
import { Outbox } from "./outbox.js";
import { Stage } from "./stage.js";

/** A longer pause counts as this much work. */
const LONGEST_PAUSE_S = 90;
/** For this long after segments appear that nobody has looked at, they cannot be accepted: a double click must not count twice. */
const FIRST_LOOK_MS = 350;
const VERDICTS = ["accept", "skip", "reject"];
const STATES = {
  open: "", started: "Not accepted yet.", skipped: "Skipped before.", accepted: "Accepted.",
  changed: "Changed since it was accepted. Accept it again to keep the changes.", rejected: "Rejected. Accept it to take that back.",
};

export class Editor {
  stage = new Stage();
  /** The stroke that is being drawn. @type {Stroke | null} */
  inHand = null;
  #outbox = new Outbox((deed, outcome) => this.#heard(deed, outcome));
  /** Counts requests to open a patch, so that a late answer to an earlier one is ignored. */
  #opening = 0;
  #busy = false;
  #lastAction = performance.now();
  #appeared = 0;
  /** @type {string[]} */
  #others = [];

  get patch() {
    return this.stage.shown?.patch;
  }

  /** An edit is waiting, since the server cannot be reached or cannot save it. */
  get isStuck() {
    return this.#outbox.stuck;
  }

  /** Not between a verdict and the next patch. */
  get isReady() {
    return Boolean(this.patch) && !this.#busy && !this.#outbox.deeds.some((deed) => VERDICTS.includes(deed.entry.action));
  }

  /** Once all earlier edits are saved, since those may be this patch's. @param {string} [key] by default, the next one */
  async open(key) {
    await this.#outbox.sent;
    await this.#fetch(key);
  }

  /** @param {Action} action @param {Stroke} [stroke] */
  act(action, stroke) {
    const [{ patch }, now, verdict] = [this, performance.now(), VERDICTS.includes(action)];
    if (!patch || !this.isReady || (verdict && (this.#outbox.stuck || this.inHand))) return;
    if (action === "accept" && now - this.#appeared < FIRST_LOOK_MS) return;
    const seconds = Math.round(10 * Math.min((now - this.#lastAction) / 1000, LONGEST_PAUSE_S)) / 10;
    this.#lastAction = now;
    const entry = { id: randomTag(), ...visitor, action, stroke, seconds };
    this.#outbox.add({ key: patch.key, seen: patch.seen, start: patch.start, entry });
    this.update();
  }

  /** Follows what has happened elsewhere: new patches, a new model, or edits in another tab. @param {Status} status */
  async follow(status) {
    // An answer that is still being drawn would look like someone else's edit.
    if (!this.#outbox.deeds.length) await this.#outbox.sent;
    const { patch } = this;
    if (this.#busy || this.inHand || this.#outbox.deeds.length) return;
    if (!patch) {
      const ranking = status.jobs.rank?.state;
      element("waiting-text").textContent =
        ranking === "running" ? "Finding more patches…"
        : status.exhausted ? "No patch is left in this volume. Skipped ones are in the overview."
        : ranking === "failed" ? "No more patches could be found." : "Waiting for a patch…";
      return this.#fetch();
    }
    if (status.patch?.key !== patch.key) return;
    this.#others = status.patch.others;
    this.update();
    const renewed = patch.status === "open" && patch.model !== status.model;
    if (!renewed && status.patch.seen <= patch.seen) return;
    await this.#fetch(patch.key);
    toast(renewed ? "The model has learnt. These are its new colours." : "This patch was changed in another window.");
  }

  update() {
    const [{ patch }, { deeds, stuck }] = [this, this.#outbox];
    const unanswered = deeds.flatMap((deed) => (deed.key === patch?.key && deed.entry.stroke) || []);
    this.stage.strokes = this.inHand ? [...unanswered, this.inHand] : unanswered;
    this.stage.redraw();
    element("waiting").hidden = Boolean(patch);
    for (const id of VERDICTS) button(id).disabled = !patch || stuck;
    button("undo").disabled = !patch?.can_undo && !unanswered.length;
    button("redo").disabled = !patch?.can_redo;
    element("saved").textContent = stuck ? "Not saved yet" : deeds.length ? "Saving…" : "All edits are saved";
    element("place").textContent = patch ? `Section ${patch.z} · x ${patch.x}, y ${patch.y}` : "";
    const shared = this.#others.length ? `Also open for ${this.#others.join(", ")}.` : "";
    element("state").textContent = patch ? `${STATES[patch.status]} ${shared}`.trim() || `Proposed by ${patch.model}` : "";
  }

  /** @param {Deed} deed @param {Outcome | null} outcome */
  async #heard(deed, outcome) {
    if (outcome && deed.key === this.patch?.key) {
      toast(outcome.notice);
      if (VERDICTS.includes(deed.entry.action) && !outcome.notice) await this.#fetch();
      else await this.#show(outcome.patch);
    }
    this.update();
  }

  /** @param {string} [key] */
  async #fetch(key) {
    const turn = ++this.#opening;
    this.#busy = true;
    try {
      /** @type {{patch: Patch | null}} */
      const { patch } = await post("open", { ...visitor, key });
      if (turn !== this.#opening) return;
      alertOn("opening", "");
      this.#others = [];
      this.#appeared = performance.now();
      if (patch) await this.#show(patch);
      else this.stage.shown = null;
      if (patch) sessionStorage.setItem(location.pathname, patch.key);
      else sessionStorage.removeItem(location.pathname);
    } catch (error) {
      alertOn("opening", `The patch cannot be opened. ${messageOf(error)}`, { closable: true });
      if (!key) this.stage.shown = null;
    } finally {
      if (turn === this.#opening) this.#busy = false;
      this.update();
    }
  }

  /** @param {Patch} patch */
  async #show(patch) {
    const before = this.stage.shown;
    const same = before?.patch.key === patch.key;
    const sections = same ? before.sections : [0, 1, 2].map((n) => this.#image(`sections/${patch.key}/${n}.png`));
    const [layers] = await Promise.all([Layers.of(patch), same || sections[1].decode()]);
    this.stage.shown = { patch, layers, sections };
    if (same) return;
    this.#lastAction = this.#appeared = performance.now();
    this.stage.fit();
    dispatchEvent(new Event("patch"));
  }

  /** @param {string} src */
  #image(src) {
    return Object.assign(new Image(), { src, onload: () => this.stage.redraw() });
  }
}
