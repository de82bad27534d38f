"""On a GPU machine, with generated data: the GPU's tests, and each runtime's parity and speed.

It prints the tables for docs/benchmarks.md. A runtime that is not installed gets a row that says
so, and so does whatever would run past the time limit. The large volume is links to a few files.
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

from common import hardware, header, linked_sections, row, timed, write_stack
from loops import training_rates
from macs_core.defaults import ARCH
from macs_core.phantom import phantom
from macs_core.runs.folder import open_run
from macs_serving.inference.runtimes.catalogue import BACKENDS
from macs_serving.scoring.store import open_scores
from macs_training.data.crops import Example, Pool
from peers import peer_seconds
from published import published_rate

LONGEST_S = 120
RESERVED_S = 100
"""For the parts after scoring."""
PEER_SECTIONS = 100
MEDIUM_SECTIONS = 240
TESTS = ("tests/serving/inference/test_runtimes.py", "tests/training/test_training.py")
PEERS = {
    "monai-autocast": "MONAI, autocast",
    "autocast": "PyTorch, autocast",
    "monai-tuned": "MONAI, compiled",
}


def last_line(error) -> str:
    return str(error).strip().splitlines()[-1][-150:]


def scores_of(run):
    return open_scores(run / "scores.zarr")[0].read().result().ravel()


def write_volume(path, mosaics, sections):
    write_stack(path, (mosaics[z % len(mosaics)] for z in range(sections)), sections)
    return path


def tests(seconds_left) -> bool:
    line = [sys.executable, "-m", "pytest", "-q", "-k", "(cuda or gpu_is_full or replayed)", *TESTS]
    root = Path(__file__).parents[1]
    try:
        done = subprocess.run(
            line, cwd=root, capture_output=True, text=True, timeout=seconds_left()
        )
    except subprocess.TimeoutExpired:
        print("\nThe tests ran out of time.")
        return False
    print("\nTests:", done.stdout if done.returncode else done.stdout.splitlines()[-1])
    return not done.returncode


def scoring(folder, mosaics, sections, seconds_left) -> None:
    small, mpx = write_volume(folder / "small.tif", mosaics, 2), sections * 4096**2 / 1e6
    large = linked_sections(folder / "large", mosaics, sections)
    stack = write_volume(folder / "peers.tif", mosaics, PEER_SECTIONS)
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
        job = name, stack, "general", sections, PEER_SECTIONS, "--device=cuda", "--window=4096"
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
            row(title, "not run", "", "", "", last_line(error))
        else:
            row(title, f"{mpx / spent:,.0f}", f"{mpx / spent / baseline:,.0f}", *more)


def commands(folder, mosaics, seconds_left) -> None:
    volume = write_volume(folder / "medium.tif", mosaics, MEDIUM_SECTIONS)
    header(f"With the defaults, on {MEDIUM_SECTIONS * 4096**2 / 1e6:,.0f} Mpx", "s")
    for name, out in {"score": "run", "predict": "map.zarr", "adapt": "model"}.items():
        try:
            spent, _ = timed(name, volume, "--out", folder / out, limit_s=seconds_left())
        except RuntimeError as error:
            row(f"`{name}`", f"not run: {last_line(error)}")
        else:
            row(f"`{name}`", f"{spent:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tests", "scoring", "training", "commands"])
    parser.add_argument("--sections", type=int, default=6000, help="of 4096²; 6000 are 100 Gpx")
    parser.add_argument("--limit", type=float, default=460, help="seconds in all")
    a = parser.parse_args()
    deadline = time.monotonic() + a.limit
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")
    print(hardware())
    pieces, ids = phantom((4, 1024, 1024))
    mosaics = [np.tile(piece, (4, 4)) for piece in pieces]

    def seconds_left(reserved=0):
        return min(max(deadline - reserved - time.monotonic(), 0), LONGEST_S)

    with tempfile.TemporaryDirectory() as name:
        os.environ["MACS_CACHE"] = name
        passed = "tests" not in a.parts or tests(seconds_left)
        if "scoring" in a.parts:
            scoring(Path(name), mosaics, a.sections, lambda: seconds_left(RESERVED_S))
        if "training" in a.parts:
            pool = Pool(list(map(Example.labelled, pieces, (ids == 0) * np.uint8(255))))
            training_rates([pool], "cuda", {ARCH: 1000, "unet": 300})
        if "commands" in a.parts:
            commands(Path(name), mosaics, seconds_left)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
