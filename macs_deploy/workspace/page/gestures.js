// Turns a mouse, a trackpad, a pen or fingers into strokes, pans and zooms.
// One finger draws, and two pan and pinch. Once a pen has been used, fingers never draw, so that a
// hand can rest on the screen.

/** @import { Stage } from "./stage.js" */
/** @import { Point, Stroke } from "./types" */

const MOST_POINTS = 5000;
const PEN_ERASER = 5;
const WHEEL_NOTCH = 50;

export class Gestures {
  /** The stroke being drawn. @type {Stroke | null} */
  stroke = null;
  spaceIsDown = false;
  #drawer = 0;
  #hasPen = false;
  /** The pointers that pan, with where each was last. @type {Map<number, Point>} */
  #panning = new Map();
  /** Where the finger that draws was last. @type {Point | null} */
  #finger = null;
  #stage;
  #begin;
  #onChange;

  /**
   * @param {Stage} stage
   * @param {(point: Point, event: PointerEvent, erasing: boolean) => Stroke | null} begin with the tool in hand
   * @param {(finished: Stroke | null) => void} onChange
   */
  constructor(stage, begin, onChange) {
    this.#stage = stage;
    this.#begin = begin;
    this.#onChange = onChange;
    const { canvas } = stage;
    canvas.addEventListener("pointerdown", (event) => this.#down(event));
    canvas.addEventListener("pointermove", (event) => this.#move(event));
    canvas.addEventListener("pointerup", (event) => this.#up(event, true));
    canvas.addEventListener("pointercancel", (event) => this.#up(event, false));
    canvas.addEventListener("pointerleave", () => Object.assign(stage, { pointer: null }).redraw());
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  }

  cancel() {
    this.stroke = null;
    this.#onChange(null);
  }

  /** @param {PointerEvent} event */
  #down(event) {
    const touch = event.pointerType === "touch";
    this.#hasPen ||= event.pointerType === "pen";
    if (touch && this.stroke && !this.#finger) return;
    this.#stage.canvas.setPointerCapture(event.pointerId);
    if (touch && this.stroke && this.#finger) {
      this.#panning.set(this.#drawer, this.#finger);
      this.cancel();
    }
    const pans = touch ? this.#hasPen || this.#panning.size : this.spaceIsDown || [1, 2].includes(event.button);
    if (pans) {
      this.#panning.set(event.pointerId, [event.clientX, event.clientY]);
      return;
    }
    this.#panning.clear();
    this.#drawer = event.pointerId;
    this.#finger = touch ? [event.clientX, event.clientY] : null;
    this.stroke = this.#begin(this.#pointOf(event), event, event.button === PEN_ERASER);
    this.#onChange(null);
  }

  /** @param {PointerEvent} event */
  #move(event) {
    if (this.#panning.has(event.pointerId)) return this.#pan(event);
    if (this.stroke && event.pointerId === this.#drawer) {
      this.#finger &&= [event.clientX, event.clientY];
      const parts = event.getCoalescedEvents?.() ?? [];
      for (const part of parts.length ? parts : [event]) this.#extend(this.stroke, this.#pointOf(part));
    }
    this.#stage.pointer = event.pointerType === "touch" ? null : this.#begin(this.#pointOf(event), event, false);
    this.#stage.redraw();
  }

  /** @param {Stroke} stroke @param {Point} point */
  #extend(stroke, point) {
    const [x, y] = stroke.points[stroke.points.length - 1];
    if (Math.hypot(point[0] - x, point[1] - y) < 0.5) return;
    if (stroke.points.length === MOST_POINTS) stroke.points = stroke.points.filter((_, i) => i % 2 === 0);
    stroke.points.push(point);
  }

  /** @param {PointerEvent} event @param {boolean} completed */
  #up(event, completed) {
    this.#panning.delete(event.pointerId);
    if (!this.stroke || event.pointerId !== this.#drawer) return;
    const { stroke } = this;
    if (completed) this.#extend(stroke, this.#pointOf(event));
    this.stroke = null;
    this.#onChange(completed ? stroke : null);
  }

  /** @param {PointerEvent} event */
  #pan(event) {
    const before = this.#grip();
    this.#panning.set(event.pointerId, [event.clientX, event.clientY]);
    const after = this.#grip();
    this.#stage.pan(after.clientX - before.clientX, after.clientY - before.clientY);
    if (before.span && after.span) this.#stage.zoom(after.span / before.span, this.#stage.pointAt(after));
  }

  /** The middle of the first two pointers that pan, and their distance. */
  #grip() {
    const [a, b = a] = this.#panning.values();
    return { clientX: (a[0] + b[0]) / 2, clientY: (a[1] + b[1]) / 2, span: Math.hypot(a[0] - b[0], a[1] - b[1]) };
  }

  /** A trackpad's pinch arrives with Ctrl, its scrolling in fine steps, and a wheel in notches. @param {WheelEvent} event */
  #wheel(event) {
    event.preventDefault();
    const notch = event.deltaMode !== 0 || (event.deltaX === 0 && Math.abs(event.deltaY) >= WHEEL_NOTCH);
    if (notch) this.#stage.zoom(1.25 ** -Math.sign(event.deltaY), this.#stage.pointAt(event));
    else if (event.ctrlKey) this.#stage.zoom(Math.exp(-event.deltaY / 100), this.#stage.pointAt(event));
    else this.#stage.pan(-event.deltaX, -event.deltaY);
  }

  /** @param {PointerEvent} event @returns {Point} */
  #pointOf(event) {
    const [x, y] = this.#stage.pointAt(event).map((n) => Math.round(10 * Math.min(Math.max(n, -9999), 9999)) / 10);
    return [x, y];
  }
}
