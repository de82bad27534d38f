// A patch's segments, marks and label, as things that a canvas can draw.

/** @import { Patch } from "./types" */

const [MEMBRANE, NOT_A_CELL, UNSURE] = [1, 3, 4];
const NOT_JUDGED = 128;

export class Layers {
  /** @type {OffscreenCanvas | null} */
  #membranes = null;
  /** @type {{id: number, picture: OffscreenCanvas} | null} */
  #highlight = null;

  /** @param {Patch} patch */
  static async of(patch) {
    const packed = Uint8Array.from(atob(patch.layers), (letter) => letter.charCodeAt(0));
    const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new Layers(patch, await new Response(stream).arrayBuffer());
  }

  /** @param {Patch} patch @param {ArrayBuffer} buffer */
  constructor({ width, height }, buffer) {
    const size = width * height;
    this.width = width;
    this.height = height;
    this.segments = new Uint16Array(buffer, 0, size);
    this.marks = new Uint8Array(buffer, 2 * size, size);
    this.label = new Uint8Array(buffer, 3 * size, size);
    this.outlines = outlinesOf(this.segments, width, height);
    /** @type {number[]} */
    const colours = [];
    this.cells = this.#picture((i) => {
      const [id, mark] = [this.segments[i], this.marks[i]];
      return mark === NOT_A_CELL || mark === UNSURE ? 0 : (colours[id] ??= colourOf(id));
    });
    this.marked = this.#picture((i) => {
      const [x, y] = [i % width, Math.floor(i / width)];
      if (this.marks[i] === NOT_A_CELL) return (x + y) % 6 < 2 ? rgba(255, 105, 150, 210) : rgba(40, 0, 20, 70);
      if (this.marks[i] === UNSURE) return x % 5 < 2 && y % 5 < 2 ? rgba(255, 205, 80, 240) : rgba(60, 45, 0, 50);
      return this.marks[i] === MEMBRANE ? rgba(0, 214, 255, 130) : 0;
    });
  }

  /** Membrane in blue, and what is not judged in yellow. */
  get membranes() {
    this.#membranes ??= this.#picture((i) => {
      if (this.label[i] === NOT_JUDGED) return rgba(255, 205, 80, 70);
      return this.label[i] ? rgba(0, 214, 255, 140) : 0;
    });
    return this.#membranes;
  }

  /** The segment at a point; 0 outside the patch. @param {number} x @param {number} y */
  segmentAt(x, y) {
    const inside = x >= 0 && y >= 0 && x < this.width && y < this.height;
    return inside ? this.segments[Math.floor(y) * this.width + Math.floor(x)] : 0;
  }

  /** A light veil over one segment. @param {number} id */
  highlight(id) {
    if (this.#highlight?.id !== id) {
      this.#highlight = { id, picture: this.#picture((i) => (this.segments[i] === id ? rgba(255, 255, 255, 34) : 0)) };
    }
    return this.#highlight.picture;
  }

  /** @param {(index: number) => number} colourAt */
  #picture(colourAt) {
    const image = new ImageData(this.width, this.height);
    const pixels = new Uint32Array(image.data.buffer);
    for (let i = 0; i < pixels.length; i++) pixels[i] = colourAt(i);
    const canvas = new OffscreenCanvas(this.width, this.height);
    canvas.getContext("2d")?.putImageData(image, 0, 0);
    return canvas;
  }
}

/** @param {number} r @param {number} g @param {number} b @param {number} a */
const rgba = (r, g, b, a) => (a << 24) | (b << 16) | (g << 8) | r;

/** Steps of the golden angle keep the hues of nearby numbers far apart. @param {number} id */
function colourOf(id) {
  const [hue, lightness] = [((id * 0.618034) % 1) * 12, 0.5 + 0.08 * (id % 3)];
  const channel = (/** @type {number} */ offset) => {
    const k = (offset + hue) % 12;
    return Math.round(255 * (lightness - 0.9 * (1 - lightness) * Math.max(-1, Math.min(k - 3, 9 - k, 1))));
  };
  return rgba(channel(0), channel(8), channel(4), 255);
}

/**
 * Marching squares: around each pixel corner, lines join the middles of the edges that part two segments.
 * @param {Uint16Array} ids @param {number} width @param {number} height
 */
function outlinesOf(ids, width, height) {
  const path = new Path2D();
  for (let y = 1; y < height; y++) {
    for (let x = 1; x < width; x++) {
      const i = y * width + x;
      const a = ids[i - width - 1], b = ids[i - width], c = ids[i - 1], d = ids[i];
      if (a === b && a === c && a === d) continue;
      const ends = [a !== b && [x, y - 0.5], c !== d && [x, y + 0.5], a !== c && [x - 0.5, y], b !== d && [x + 0.5, y]]
        .filter((end) => end !== false);
      const [hubX, hubY] = ends.length === 2 ? ends.splice(0, 1)[0] : [x, y];
      for (const [endX, endY] of ends) {
        path.moveTo(hubX, hubY);
        path.lineTo(endX, endY);
      }
    }
  }
  return path;
}
