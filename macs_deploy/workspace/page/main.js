// Starts the page, switches between its two screens, and keeps both up to date.

/** @import { Overview, Status } from "./types" */
import { order, showActivity } from "./activity.js";
import { alertOn } from "./alerts.js";
import { messageOf, post, visitor } from "./api.js";
import { connectControls } from "./controls.js";
import { button, element, find, input } from "./dom.js";
import { Editor } from "./editor.js";
import { showOutputs } from "./outputs.js";
import { connectOverview, showOverview } from "./overview.js";

const POLL_MS = 1000;
const editor = new Editor();
const guide = find("#guide", HTMLDialogElement);
let [timer, polls] = [0, 0];

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  try {
    /** @type {Status} */
    const status = await post("status", { ...visitor, key: editor.patch?.key });
    alertOn("connection", "");
    showActivity(status);
    if (element("overview").hidden) {
      await editor.follow(status);
    } else {
      /** @type {Overview} */
      const facts = await post("overview", visitor);
      showOverview(facts, status, reopen);
      showOutputs(facts, status);
    }
  } catch (error) {
    alertOn("connection", editor.isStuck ? "" : messageOf(error));
  }
  if (turn === polls) timer = setTimeout(poll, POLL_MS);
}

/** @param {string} key */
async function reopen(key) {
  await editor.open(key);
  location.hash = "";
}

function showScreen() {
  const wanted = location.hash === "#overview" ? "overview" : "editor";
  for (const screen of ["editor", "overview"]) {
    element(screen).hidden = screen !== wanted;
    element(`to-${screen}`).ariaCurrent = screen === wanted ? "page" : null;
  }
}

function showGuide() {
  Object.assign(input("name"), { value: localStorage.getItem("name") ?? "", placeholder: visitor.name });
  guide.showModal();
}

element("welcome").addEventListener("submit", (event) => {
  event.preventDefault();
  guide.close();
});
guide.addEventListener("close", () => {
  visitor.name = input("name").value.trim() || visitor.name;
  localStorage.setItem("name", visitor.name);
  button("person").textContent = visitor.name;
  if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
});
for (const id of ["help", "person"]) button(id).addEventListener("click", showGuide);
button("learn").addEventListener("click", () => order("learn"));
addEventListener("hashchange", () => {
  showScreen();
  void poll();
});
addEventListener("patch", () => setTimeout(poll));

connectControls(editor);
connectOverview();
showScreen();
button("person").textContent = visitor.name;
if (!localStorage.getItem("name")) showGuide();
await editor.open(sessionStorage.getItem(location.pathname) ?? undefined);
void poll();
