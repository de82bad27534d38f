"""`annotate` through a real Chromium: how soon things show, and how well its tools teach."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch as patched

import numpy as np
import tensorstore as ts
from playwright.sync_api import sync_playwright

import macs_deploy
from common import PIXEL_NM, data, domain, hardware, header, linked_sections, real_sections, row
from macs_deploy.workspace.coach import Coach
from mixed import read
from scripted import mistakes, stroke_for

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/front/workspace")]
from clients import Caller, Person, Server, layers_of

MOST_ACTIONS = 24
STOPWATCH = """() => {
  // From the event that asks for something to the frame that draws it.
  let began = 0;
  window.delays = {seen: [], key: []};
  const begin = (event) => (began = event.timeStamp);
  for (const kind of ["pointerup", "keydown"]) addEventListener(kind, begin, true);
  const canvas = document.getElementById("drawing");
  let last = {...canvas.dataset};
  new MutationObserver(() => {
    const name = ["key", "seen"].find((name) => canvas.dataset[name] !== last[name]);
    if (name) delays[name].push(performance.now() - began);
    last = {...canvas.dataset};
  }).observe(canvas, {attributes: true});
}"""


def linked_zarr(folder: Path) -> Path:
    """100 Gpx in compressed chunks of 64³, of which 256 are real."""
    spec = {"driver": "zarr", "kvstore": f"file://{folder}", "metadata": {"chunks": [64] * 3}}
    store = ts.open(spec, create=True, dtype="uint8", shape=(960, 10240, 10240)).result()
    store[:64, :1024, :1024] = np.resize(read("vnc", "train")[0], (64, 1024, 1024))
    for z, y, x in np.ndindex(15, 160, 160):
        if z or max(y, x) >= 16:
            os.link(folder / f"0.{y % 16}.{x % 16}", folder / f"{z}.{y}.{x}")
    return folder


def work_a_little(person, patches):
    """Five edits on each. Returns the delays in ms of the edits, and of the next patch."""
    person.page.evaluate(STOPWATCH)
    for _ in range(patches):
        person.edit("1", (20, 100), (120, 110), (230, 100))
        person.edit("2", (128, -4), (120, 128), (128, 260))
        person.edit("3", (20, 200), (90, 210))
        person.edit("4", (150, 30), (220, 40))
        person.edit("Control+z")
        person.finish("s")
    return person.page.evaluate("[delays.seen, delays.key]")


def speed(browser, folder: Path) -> None:
    volumes = {
        "isbi-stack.tif": lambda: data() / "files/isbi-stack.tif",
        "100 Gpx of TIFF sections": lambda: linked_sections(
            folder / "sections", list(real_sections(4, 10_000)), 1000
        ),
        "100 Gpx of Zarr": lambda: linked_zarr(folder / "chunks.zarr"),
    }
    times = "Edit, ms", "Next patch, ms", "Edit while learning", "Next patch while learning"
    header("Median, slowest", "First patch, s", *times, "New proposals, s")
    for number, (name, make) in enumerate(volumes.items()):
        volume, context = make(), browser.new_context(viewport={"width": 1366, "height": 768})
        os.sync()
        began = time.perf_counter()
        server = Server(volume, "--out", folder / f"project-{number}")
        try:
            person = Person(context, server.address, "Simulated")
            first = time.perf_counter() - began
            idle = work_a_little(person, 3)
            for _ in range(3):
                person.finish()
            person.page.wait_for_timeout(15_000)  # For the jobs that find more patches to end.
            person.page.click("#learn")
            began = time.perf_counter()
            person.page.wait_for_timeout(5000)
            busy = work_a_little(person, 3)
            person.wait_for("model", "model-1")
            learnt = time.perf_counter() - began
        finally:
            server.kill()
            context.close()
        cells = (f"{np.median(ms):.0f}, {max(ms):.0f}" for ms in (*idle, *busy))
        row(name, f"{first:.1f}", *cells, f"{learnt:.0f}")


def correct(person, eyes, truth, rng) -> int:
    """Mends the patch on the screen, and accepts it. Returns the number of actions, with that."""
    tried = set()
    while len(tried) < MOST_ACTIONS:
        segments, marks = layers_of(eyes.open(person.shown("key")))
        left = [m for m in mistakes(segments, marks > 0, truth) if m[2].tobytes() not in tried]
        if not left:
            break
        _, tool, region = left[0]
        tried.add(region.tobytes())
        person.page.keyboard.press(tool)
        with person.page.expect_response("**/api/act"):
            person.drag(*stroke_for(tool, region, segments, rng))
    return len(tried) + 1


def teaching(browser, folder: Path, split: str, seeds: int) -> None:
    header("`vi_segments`, Dice", "Before", "Exact masks", "The page's tools", "Actions a patch")
    for name in "vnc", "isbi2012":
        size, masks, results, actions = PIXEL_NM[name], read(name, "train")[1], [], []
        for seed in range(seeds):
            work = folder / f"{name}-{seed}"
            run = macs_deploy.score(
                domain(name) / "train/raw", out=work / "run", pixel_size=size, seed=seed
            )
            truths = [masks[patch.box.slices][0] for patch in run.queue]
            # Nothing is learnt on the way, so that both kinds of label start from one model.
            with (
                patched.object(Coach, "_decide"),
                macs_deploy.annotate(run, work / "project", browser=False) as workspace,
                browser.new_context() as context,
            ):
                person, eyes = (
                    Person(context, workspace.address, "Simulated"),
                    Caller(workspace.address, "Simulated"),
                )
                for patch, truth in zip(run.queue, truths, strict=True):
                    person.wait_for("key", f"round-1-{patch.stem}")
                    actions.append(correct(person, eyes, truth, np.random.default_rng(seed)))
                    person.page.wait_for_timeout(400)
                    with person.page.expect_response("**/api/open"):
                        person.page.keyboard.press("Enter")
                    run.write_crop("labels", patch, truth)
            models = [
                None,
                macs_deploy.finetune(run, out=work / "exact", encoding="white", seed=seed),
                macs_deploy.finetune(work / "project/round-1", out=work / "tools", seed=seed),
            ]
            found = (
                macs_deploy.evaluate(domain(name), model=m, split=split, pixel_size=size)
                for m in models
            )
            results.append([[each["vi_segments"], each["dice"]] for each in found])
        cells = (f"{vi:.3f}, {dice:.3f}" for vi, dice in np.mean(results, 0))
        row(name, *cells, f"{np.mean(actions):.1f}")


def screenshot(browser, folder: Path) -> None:
    """The README's picture, of the demo's generated tissue."""
    macs_deploy.demo(folder / "demo")
    context = browser.new_context(viewport={"width": 1180, "height": 660})
    with macs_deploy.annotate(folder / "demo/run", browser=False) as workspace:
        person = Person(context, workspace.address, "Demo")
        person.page.wait_for_timeout(1500)
        person.page.screenshot(path=Path(__file__).parents[1] / "docs/annotate.jpg", quality=85)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "teaching", "screenshot"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=5)
    a = parser.parse_args()
    print(hardware())
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        if a.part == "speed":
            speed(browser, Path(folder))
        elif a.part == "teaching":
            teaching(browser, Path(folder), a.split, a.seeds)
        else:
            screenshot(browser, Path(folder))


if __name__ == "__main__":
    main()
