// Draws the patch in its context, at any zoom. Coordinates are the patch's own pixels.

/** @import { Layers } from "./layers.js" */
/** @import { Patch, Point, Stroke } from "./types" */
import { find, input } from "./dom.js";

const STROKE_COLOURS = {
  join: "#fff", split: "#ffe14d", paint: "#00d6ffa0", erase: "#ffffff90", not_a_cell: "#ff6996a0", unsure: "#ffcd5090",
};
const SHOWN_MARGIN = 0.12;
const [LEAST_ZOOM, MOST_ZOOM] = [0.2, 40];

export const hasBrush = (/** @type {string} */ tool) => tool !== "join" && tool !== "split";

export class Stage {
  image = find("#image", HTMLCanvasElement);
  canvas = find("#drawing", HTMLCanvasElement);
  /** @type {{patch: Patch, layers: Layers, sections: HTMLImageElement[]} | null} */
  shown = null;
  /** Those that the server has yet to answer. @type {Stroke[]} */
  strokes = [];
  /** Where the pointer is, with a stroke of the tool in hand. @type {Stroke | null} */
  pointer = null;
  overlay = "segments";
  section = 1;
  #view = { x: 0, y: 0, zoom: 1 };
  #fitted = true;
  #frame = 0;
  #drawnImage = "";

  constructor() {
    new ResizeObserver(() => (this.#fitted ? this.fit() : this.redraw())).observe(this.canvas);
    for (const id of ["contrast", "brightness", "opacity"]) input(id).addEventListener("input", () => this.redraw());
  }

  /** @param {{clientX: number, clientY: number}} event @returns {Point} */
  pointAt({ clientX, clientY }) {
    const [box, { x, y, zoom }] = [this.canvas.getBoundingClientRect(), this.#view];
    return [(clientX - box.left - x) / zoom, (clientY - box.top - y) / zoom];
  }

  fit() {
    if (!this.shown || !this.canvas.clientWidth) return;
    const [{ width, height }, { clientWidth, clientHeight }] = [this.shown.patch, this.canvas];
    const zoom = Math.min(clientWidth / width, clientHeight / height) / (1 + 2 * SHOWN_MARGIN);
    this.#view = { x: (clientWidth - zoom * width) / 2, y: (clientHeight - zoom * height) / 2, zoom };
    this.#fitted = true;
    this.redraw();
  }

  /** @param {number} factor @param {Point} [about] stays where it is; by default, the middle of the screen */
  zoom(factor, about) {
    const [view, box] = [this.#view, this.canvas.getBoundingClientRect()];
    const [x, y] = about ?? this.pointAt({ clientX: box.left + box.width / 2, clientY: box.top + box.height / 2 });
    const change = Math.min(Math.max(view.zoom * factor, LEAST_ZOOM), MOST_ZOOM) - view.zoom;
    view.zoom += change;
    this.pan(-x * change, -y * change);
  }

  /** Some of the patch always stays in sight. @param {number} right @param {number} down */
  pan(right, down) {
    if (!this.shown) return;
    const [view, { width, height }] = [this.#view, this.shown.patch];
    view.x = Math.min(Math.max(view.x + right, 40 - width * view.zoom), this.canvas.clientWidth - 40);
    view.y = Math.min(Math.max(view.y + down, 40 - height * view.zoom), this.canvas.clientHeight - 40);
    this.#fitted = false;
    this.redraw();
  }

  redraw() {
    if (this.#frame) return;
    this.#frame = requestAnimationFrame(() => {
      this.#frame = 0;
      if (!this.shown) return;
      const { patch, layers, sections } = this.shown;
      const view = Object.values(this.#view).join();
      this.#drawImage(patch, sections[this.section], view);
      const context = this.#cleared(this.canvas);
      this.#drawOverlay(context, layers);
      this.#drawStrokes(context);
      // For scripts and tests: what is on the screen now.
      Object.assign(this.canvas.dataset, { key: patch.key, seen: patch.seen, model: patch.model, view });
    });
  }

  /** @param {HTMLCanvasElement} canvas */
  #cleared(canvas) {
    const [context, ratio, { x, y, zoom }] = [canvas.getContext("2d"), devicePixelRatio, this.#view];
    if (!context) throw new Error("This browser cannot draw on a canvas.");
    const [width, height] = [Math.round(canvas.clientWidth * ratio), Math.round(canvas.clientHeight * ratio)];
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    context.resetTransform();
    context.clearRect(0, 0, width, height);
    context.setTransform(ratio * zoom, 0, 0, ratio * zoom, ratio * x, ratio * y);
    return Object.assign(context, { lineCap: "round", lineJoin: "round" });
  }

  /** @param {Patch} patch @param {HTMLImageElement} section @param {string} view */
  #drawImage({ width, height, margin, real }, section, view) {
    const [brightness, contrast] = [input("brightness").value, input("contrast").value];
    this.image.style.filter = brightness === "1" && contrast === "1" ? "" : `brightness(${brightness}) contrast(${contrast})`;
    const wanted = [section.src, view, this.image.clientWidth, this.image.clientHeight, devicePixelRatio].join();
    if (wanted === this.#drawnImage) return;
    this.#drawnImage = section.complete ? wanted : "";
    const [context, [, [top, bottom], [left, right]]] = [this.#cleared(this.image), real];
    /** @type {[number, number, number, number]} */
    const place = [left - margin, top - margin, right - left, bottom - top];
    if (section.naturalWidth) context.drawImage(section, left, top, right - left, bottom - top, ...place);
    const around = new Path2D();
    around.rect(...place);
    around.rect(0, 0, width, height);
    context.fillStyle = "#0d0f1360";
    context.fill(around, "evenodd");
  }

  /** @param {CanvasRenderingContext2D} context @param {Layers} layers */
  #drawOverlay(context, layers) {
    const [pixel, own] = [1 / this.#view.zoom, this.section === 1];
    if (this.overlay === "label" && own) context.drawImage(layers.membranes, 0, 0);
    if (this.overlay === "segments" && own) {
      context.globalAlpha = input("opacity").valueAsNumber;
      context.drawImage(layers.cells, 0, 0);
      context.globalAlpha = 1;
      const id = this.pointer && layers.segmentAt(...this.pointer.points[0]);
      if (id) context.drawImage(layers.highlight(id), 0, 0);
      context.drawImage(layers.marked, 0, 0);
    }
    if (this.overlay === "segments") {
      Object.assign(context, { strokeStyle: own ? "#ffffffb8" : "#4cc9b090", lineWidth: pixel, lineCap: "butt" });
      context.stroke(layers.outlines);
    }
    Object.assign(context, { strokeStyle: own ? "#fff" : "#f2b24c", lineWidth: 2 * pixel, lineCap: "round" });
    context.strokeRect(-pixel, -pixel, layers.width + 2 * pixel, layers.height + 2 * pixel);
  }

  /** @param {CanvasRenderingContext2D} context */
  #drawStrokes(context) {
    const pixel = 1 / this.#view.zoom;
    for (const { tool, points, radius } of this.strokes) {
      context.beginPath();
      context.moveTo(...points[0]);
      for (const point of points) context.lineTo(...point);
      Object.assign(context, { strokeStyle: STROKE_COLOURS[tool], lineWidth: hasBrush(tool) ? 2 * radius : 3 * pixel });
      context.stroke();
    }
    if (this.pointer && hasBrush(this.pointer.tool)) {
      context.beginPath();
      context.arc(...this.pointer.points[0], this.pointer.radius, 0, 2 * Math.PI);
      Object.assign(context, { strokeStyle: "#fff", lineWidth: pixel });
      context.stroke();
    }
  }
}
