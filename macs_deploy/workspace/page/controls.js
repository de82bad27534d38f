// The editor's buttons, sliders and keys.

/** @import { Editor } from "./editor.js" */
/** @import { Tool } from "./types" */
import { toast } from "./alerts.js";
import { button, choice, element, find, input } from "./dom.js";
import { Gestures } from "./gestures.js";
import { hasBrush } from "./stage.js";

/** @type {Record<Tool, string>} */
const HINTS = {
  join: "Drag across colours that are one cell. Hold Shift to split instead.",
  split: "Draw along a missed membrane, from one edge of a colour to another, or as a closed loop.",
  paint: "Paint membrane. Paint that runs right across a colour splits it.",
  erase: "Rub out membrane or marks. A gap between two colours joins them.",
  not_a_cell: "Click a colour, or paint, where there is myelin or a gap between cells.",
  unsure: "Click a colour, or paint, where you cannot tell. Nothing is learnt there.",
};
/** @type {Partial<Record<Tool, Tool>>} */
const WITH_SHIFT = { join: "split", split: "join", paint: "erase", erase: "paint" };

/** @param {Editor} editor */
export function connectControls(editor) {
  const { stage } = editor;
  /** @type {Tool} */
  let tool = "join";

  const chooseTool = choice("tool", (value) => {
    tool = /** @type {Tool} */ (value);
    element("hint").textContent = HINTS[tool];
    element("brush-row").hidden = !hasBrush(tool);
  });
  const chooseOverlay = choice("overlay", (overlay) => Object.assign(stage, { overlay }).redraw());
  const pressSection = choice("section", (value) => Object.assign(stage, { section: Number(value) }).redraw());
  const sectionButton = (/** @type {number} */ n) => find(`[data-section="${n}"]`, HTMLButtonElement);
  const chooseSection = (/** @type {number} */ n) =>
    sectionButton(n).disabled ? toast("The volume ends here.") : pressSection(String(n));

  const gestures = new Gestures(
    stage,
    (point, event, erasing) => {
      if (!editor.patch || !editor.isReady) return null;
      const radius = Math.min(Math.max(input("brush").valueAsNumber * editor.patch.scale, 0.5), 128);
      return { tool: erasing ? "erase" : (event.shiftKey && WITH_SHIFT[tool]) || tool, points: [point], radius };
    },
    (finished) => {
      // Strokes belong to the patch's own section, so nobody should trace a neighbour by mistake.
      if (gestures.stroke) pressSection("1");
      editor.inHand = gestures.stroke;
      if (finished) editor.act("stroke", finished);
      editor.update();
    },
  );

  addEventListener("patch", () => {
    const [first, stop] = editor.patch?.real[0] ?? [1, 2];
    for (const n of [0, 2]) sectionButton(n).disabled = n < first || n >= stop;
    pressSection("1");
  });
  for (const action of /** @type {const} */ (["undo", "redo", "accept", "skip", "reject"])) {
    button(action).addEventListener("click", () => editor.act(action));
  }
  button("zoom-in").addEventListener("click", () => stage.zoom(1.4));
  button("zoom-out").addEventListener("click", () => stage.zoom(1 / 1.4));
  button("fit").addEventListener("click", () => stage.fit());
  // After a click, the keys must go on meaning the shortcuts, and not that button again.
  addEventListener("click", (event) => {
    const { activeElement } = document;
    if (event.detail && !element("editor").hidden && !activeElement?.closest("dialog") && activeElement instanceof HTMLElement) activeElement.blur();
  });

  const holdSpace = (/** @type {boolean} */ down) => stage.canvas.classList.toggle("panning", (gestures.spaceIsDown = down));
  const resize = (/** @type {number} */ steps) => input("brush").stepUp(steps);
  /** @type {Record<string, (() => unknown) | undefined>} */
  const keys = {
    ...Object.fromEntries(Object.keys(HINTS).map((name, n) => [n + 1, () => chooseTool(name)])),
    enter: () => editor.act("accept"),
    s: () => editor.act("skip"),
    x: () => editor.act("reject"),
    o: () => chooseOverlay(stage.overlay === "none" ? "segments" : "none"),
    m: () => chooseOverlay(stage.overlay === "label" ? "segments" : "label"),
    arrowleft: () => chooseSection(0),
    arrowright: () => chooseSection(2),
    " ": () => holdSpace(true),
    "[": () => resize(-1),
    "]": () => resize(1),
    "+": () => button("zoom-in").click(),
    "=": () => button("zoom-in").click(),
    "-": () => button("zoom-out").click(),
    0: () => stage.fit(),
    escape: () => gestures.cancel(),
    "?": () => button("help").click(),
    "ctrl z": () => editor.act("undo"),
    "ctrl shift z": () => editor.act("redo"),
    "ctrl y": () => editor.act("redo"),
  };
  addEventListener("keydown", (event) => {
    const [key, control] = [event.key.toLowerCase(), (event.ctrlKey || event.metaKey) && !event.altKey];
    const command = keys[control ? `ctrl ${event.shiftKey ? "shift " : ""}${key}` : key];
    const meantForFocus = event.target !== document.body && ["enter", " ", "arrowleft", "arrowright"].includes(key);
    if (!command || meantForFocus || element("editor").hidden || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    if (!event.repeat || control || "[]+=-".includes(key)) command();
  });
  addEventListener("keyup", ({ key }) => {
    if (key === " ") holdSpace(false);
    if (key === "ArrowLeft" || key === "ArrowRight") pressSection("1");
  });
  addEventListener("blur", () => holdSpace(false));

  chooseTool("join");
  chooseOverlay("segments");
  pressSection("1");
}
