"""On a GPU machine, with generated data: each runtime's parity and speed, beside PyTorch's.

Whatever would run past the time limit is stopped, and its row says so. The volume goes to the
temporary folder, and should fit in memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from common import hardware, header, row, timed, write_stack
from loops import training_rates
from macs_core.phantom import phantom
from macs_core.runs.folder import open_run
from macs_serving.inference.runtimes.catalogue import BACKENDS
from macs_serving.scoring.store import open_scores
from macs_training.data.crops import Example, Pool
from peers import peer_seconds
from published import published_rate

LONGEST_S = 120
PEER_SECTIONS = 200
MEDIUM_SECTIONS = 240
PEERS = {"autocast": "PyTorch, autocast", "eager": "PyTorch, eager", "monai-tuned": "MONAI, tuned"}


def scores_of(run):
    return open_scores(run / "scores.zarr")[0].read().result().ravel()


def write_volume(path, mosaics, sections):
    write_stack(path, (mosaics[z % len(mosaics)] for z in range(sections)), sections)
    return path


def scoring(folder, mosaics, sections, seconds_left) -> None:
    small, mpx = write_volume(folder / "small.tif", mosaics, 2), sections * 4096**2 / 1e6
    large = write_volume(folder / "large.tif", mosaics, sections)
    baseline = published_rate(mosaics[0], sample=100, device="cuda")
    timed("score", small, "--out", folder / "exact", "--runtime=openvino", "--precision=float32")
    exact = scores_of(folder / "exact")

    def ours(runtime, precision):
        """The small volume comes first, and pays for TensorRT's engine."""
        choice = "--runtime", runtime, "--precision", precision, "--device", "cuda"
        out = folder / f"{runtime}-{precision}"
        first, _ = timed("score", small, *choice, "--out", out, limit_s=seconds_left())
        error = np.abs(scores_of(out) - exact).mean() / exact.mean()
        parity = f"{spearmanr(scores_of(out), exact)[0]:.4f}, {error:.3%}"
        spent, _ = timed("score", large, *choice, "--out", f"{out}-large", limit_s=seconds_left())
        alone = mpx / open_run(f"{out}-large").record.timings["scoring_s"]
        return spent, f"{alone:,.0f}", f"{first:.1f}", parity

    def peer(name):
        job = name, large, "general", sections, PEER_SECTIONS, "--device=cuda", "--window=4096"
        return peer_seconds(*job, limit_s=seconds_left()), "", "", ""

    def with_precisions(which):
        pairs = [
            (b.runtime, p) for b in BACKENDS if b.device == "cuda" for p in b.precisions[which]
        ]
        return {f"score, {name} {p}": partial(ours, name, p) for name, p in pairs}

    # Each runtime's first precision comes early, in case time runs out.
    jobs = with_precisions(slice(1)) | {title: partial(peer, name) for name, title in PEERS.items()}
    header(
        f"Whole command on {mpx:,.0f} Mpx",
        "Mpx/s",
        "× published",
        "Mpx/s of the pass alone",
        "Two sections, s",
        "Against the CPU's float32: Spearman, error",
    )
    row("Published method", f"{baseline:.3g}", 1, "", "", "")
    for title, job in (jobs | with_precisions(slice(1, None))).items():
        try:
            spent, *more = job()
        except (RuntimeError, subprocess.SubprocessError) as error:
            row(title, "not run", "", "", "", str(error).strip().splitlines()[-1][-150:])
        else:
            row(title, f"{mpx / spent:,.0f}", f"{mpx / spent / baseline:,.0f}", *more)


def commands(folder, mosaics, seconds_left) -> None:
    volume = write_volume(folder / "medium.tif", mosaics, MEDIUM_SECTIONS)
    header(f"With the defaults, on {MEDIUM_SECTIONS * 4096**2 / 1e6:,.0f} Mpx", "s")
    for name, out in {"score": "run", "predict": "map.zarr", "adapt": "model"}.items():
        spent, _ = timed(name, volume, "--out", folder / out, limit_s=seconds_left())
        row(f"`{name}`", f"{spent:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "scoring", "commands"])
    parser.add_argument("--sections", type=int, default=3000, help="of 4096²; 3000 are 50 Gpx")
    parser.add_argument("--limit", type=float, default=460, help="seconds in all")
    a = parser.parse_args()
    deadline = time.monotonic() + a.limit
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")
    print(hardware())
    pieces, ids = phantom((4, 1024, 1024))
    if "training" in a.parts:
        labels = (ids == 0) * np.uint8(255)
        pool = Pool(list(map(Example.labelled, pieces, labels)))
        training_rates([pool], "cuda", {"compact": 1500, "unet": 500})
    mosaics = [np.tile(piece, (4, 4)) for piece in pieces]

    def seconds_left():
        return min(max(deadline - time.monotonic(), 0), LONGEST_S)

    with tempfile.TemporaryDirectory() as name:
        os.environ["MACS_CACHE"] = name
        if "scoring" in a.parts:
            scoring(Path(name), mosaics, a.sections, seconds_left)
        if "commands" in a.parts:
            commands(Path(name), mosaics, seconds_left)


if __name__ == "__main__":
    main()
