"""This version beside 0.1.0, which is installed with its `train` extra in a venv of its own."""

import argparse
import itertools
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from scipy.stats import spearmanr

import macs_deploy
from common import (
    COMMAND,
    PIXEL_NM,
    domain,
    hardware,
    header,
    real_sections,
    row,
    timed,
    write_stack,
)
from macs_core.grid import pool_sum
from macs_core.runs.folder import open_run
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.scoring.store import open_scores
from mixed import read
from speed import ROUNDS, bare_rate

UNSEEN = ("isbi2012", "vnc")
QUADRANT_PX = 64


def scoring(folder, released, sections) -> None:
    write_stack(volume := folder / "large.tif", real_sections(sections), sections)
    mpx, outs, peaks = sections * 4096**2 / 1e6, itertools.count(), {}

    def rate(name, suffix="", command=COMMAND):
        spent, peak = timed(
            name, volume, "--out", folder / f"{next(outs)}{suffix}", command=command
        )
        peaks[name, command[0]] = peak
        return mpx / spent

    # They take turns, so that a spell in which the machine is slow cannot favour one of them.
    jobs = {
        "`score`": lambda: rate("score"),
        "`score`, 0.1.0": lambda: rate("score", command=released),
        "The bare graph": lambda: bare_rate(
            next(real_sections(1)), Choice("openvino", "cpu", "int8")
        ),
        "`predict` to Zarr": lambda: rate("predict", ".zarr"),
    }
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(ROUNDS)]
    header(f"On {mpx:,.0f} Mpx", "Median Mpx/s", "`score` over this, in each round")
    for name in jobs:
        ratios = "; ".join(f"{r['`score`'] / r[name]:.2f}" for r in rounds)
        row(name, f"{statistics.median(r[name] for r in rounds):.1f}", ratios * (name != "`score`"))
    ours = (f"`{name}` {peaks[name, COMMAND[0]]:.0f} MB" for name in ("score", "predict"))
    print(f"\nPeak memory: {', '.join(ours)}.")


def ranking_of_errors(name, model, folder, split):
    """Spearman's correlation between a quadrant's score and its share of wrong pixels."""
    (raw, truth), options = read(name, split), {"model": model, "pixel_size": PIXEL_NM[name]}
    run = macs_deploy.score(raw, out=folder / "run", patch=2 * QUADRANT_PX, **options)
    macs_deploy.predict(raw, folder / "map.tif", **options)
    wrong = (tifffile.imread(folder / "map.tif") > 127) != (truth > 0)
    rows, columns = (n // QUADRANT_PX for n in raw.shape[1:])
    errors = pool_sum(wrong[:, : rows * QUADRANT_PX, : columns * QUADRANT_PX], QUADRANT_PX)
    scores = open_scores(run.path / "scores.zarr")[0, :, :rows, :columns].read().result()
    return spearmanr(scores.ravel(), errors.ravel())[0]


def accuracy(folder, models, split) -> None:
    """Both models are run by this version, since 0.1.0 cannot measure segments."""
    header("`general`: Dice, `vi_segments`, Spearman with error", *PIXEL_NM, "Mean")
    for number, (title, model) in enumerate(models.items()):
        results = []
        for name, size in PIXEL_NM.items():
            found = macs_deploy.evaluate(domain(name), model=model, split=split, pixel_size=size)
            correlation = ranking_of_errors(name, model, folder / f"{name}-{number}", split)
            results.append([found["dice"], found["vi_segments"], correlation])
        row(title, *("{:.3f}, {:.3f}, {:.3f}".format(*r) for r in [*results, np.mean(results, 0)]))


def fine_tuning(folder, commands, split, seeds) -> None:
    """Each version takes eight random patches, and learns their exact masks with its defaults."""
    results = {title: [] for title in commands}
    for number, (name, seed, title) in enumerate(itertools.product(UNSEEN, range(seeds), commands)):
        size, run, out = PIXEL_NM[name], folder / f"run-{number}", folder / f"model-{number}"
        options = "-k", 8, "--strategy", "random", "--seed", seed, "--pixel-size", size
        timed("score", domain(name) / "train/raw", "--out", run, *options, command=commands[title])
        masks, opened = read(name, "train")[1], open_run(run)
        for patch in opened.queue:
            opened.write_crop("labels", patch, masks[patch.box.slices][0])
        spent, _ = timed("finetune", run, "--out", out, "--seed", seed, command=commands[title])
        found = macs_deploy.evaluate(domain(name), model=out, split=split, pixel_size=size)
        results[title].append([spent, found["dice"], found["vi_segments"]])
    header("`finetune` on 8 patches", "Median s", *(f"{n}: Dice, `vi_segments`" for n in UNSEEN))
    for title, rows in results.items():
        means = np.reshape(rows, (len(UNSEEN), seeds, 3)).mean(1)
        spent = statistics.median(r[0] for r in rows)
        row(title, f"{spent:.1f}", *(f"{dice:.3f}, {vi:.3f}" for _, dice, vi in means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that venv's interpreter")
    parser.add_argument("parts", nargs="*", default=["scoring", "accuracy", "finetune"])
    parser.add_argument("--sections", type=int, default=120, help="of 4096²; 120 are 2 Gpx")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    a = parser.parse_args()
    released = [a.python, "-I", "-m", "macs_deploy"]  # With -I, it cannot import this version.
    where = [a.python, "-I", "-c", "import macs_deploy; print(*macs_deploy.__path__)"]
    package = Path(subprocess.check_output(where, text=True).strip())
    general = next(package.glob("**/general/model.json")).parent
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        if "scoring" in a.parts:
            scoring(Path(name), released, a.sections)
        if "accuracy" in a.parts:
            accuracy(Path(name), {"0.1.0": general, "Now": None}, a.split)
        if "finetune" in a.parts:
            fine_tuning(Path(name), {"0.1.0": released, "Now": COMMAND}, a.split, a.seeds)


if __name__ == "__main__":
    main()
