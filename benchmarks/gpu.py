"""On a GPU machine, with generated data: each runtime's parity and speed, beside PyTorch's.

Whatever would run past the time limit is stopped, and its row says so. `--device cpu` tries out the
script itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from common import COMMAND, hardware, header, row, write_stack
from macs_deploy.core.phantom import phantom
from macs_serving.runtimes.catalogue import BACKENDS
from macs_serving.scores import open_scores
from published import published_rate

LONGEST_S = 120
PEERS = Path(__file__).with_name("peers.py")


def generated_sections(count):
    pieces = phantom((4, 1024, 1024))[0]
    return (np.tile(pieces[z % 4], (4, 4)) for z in range(count))


def cells(run):
    return open_scores(run / "scores.zarr")[0].read().result().ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", type=int, default=1200, help="of 4096²; 1200 are 20 Gpx")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--limit", type=float, default=460, help="seconds in all")
    a = parser.parse_args()
    deadline, mpx = time.monotonic() + a.limit, a.sections * 4096**2 / 1e6
    if a.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")
    print(hardware(), torch.cuda.get_device_name() if a.device == "cuda" else "")

    def timed(*line):
        start = time.monotonic()
        result = subprocess.run(
            list(map(str, line)),
            capture_output=True,
            text=True,
            timeout=min(max(deadline - start, 0), LONGEST_S),
        )
        if result.returncode:
            raise RuntimeError(result.stderr.strip().splitlines()[-1])
        return time.monotonic() - start

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["MACS_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = name
        small, large = folder / "small.tif", folder / "large.tif"
        write_stack(small, generated_sections(2), 2)
        write_stack(large, generated_sections(a.sections), a.sections)
        baseline = published_rate(next(generated_sections(1)), device=a.device)
        timed(
            *COMMAND,
            "score",
            small,
            "--out",
            folder / "exact",
            "--runtime=openvino",
            "--precision=float32",
        )
        exact = cells(folder / "exact")

        def ours(runtime, precision):
            """The small volume comes first, and pays for the engine or the compilation."""
            choice = "--runtime", runtime, "--precision", precision, "--device", a.device
            out = folder / f"{runtime}-{precision}"
            first = timed(*COMMAND, "score", small, *choice, "--out", out)
            error = np.abs(cells(out) - exact).mean() / exact.mean()
            parity = f"{spearmanr(cells(out), exact)[0]:.4f}, {error:.2%}"
            spent = timed(*COMMAND, "score", large, *choice, "--out", f"{out}-large")
            timings = json.loads(Path(f"{out}-large/run.json").read_text())["timings"]
            return spent, f"{mpx / timings['scoring_s']:,.0f}", f"{first:.0f}", parity

        def peer(name):
            return timed(sys.executable, PEERS, name, large, "--device", a.device), "", "", ""

        backends = [b for b in BACKENDS if b.device == a.device]
        # Each runtime's first precision comes early, in case time runs out.
        jobs = [(ours, b.runtime, b.precisions[0]) for b in backends]
        jobs += [(peer, "autocast"), (peer, "eager")]
        jobs += [(ours, b.runtime, p) for b in backends for p in b.precisions[1:]]
        header(
            f"Whole command on {mpx:,.0f} Mpx",
            "Mpx/s",
            "× published",
            "Mpx/s of the pass alone",
            "First run, s",
            "Against the CPU's float32: Spearman, error",
        )
        row("published method, on a sample", f"{baseline:.3g}", 1, "", "", "")
        for job, *words in jobs:
            title = " ".join(words) if job is ours else f"{words[0]} PyTorch"
            try:
                spent, *more = job(*words)
            except subprocess.TimeoutExpired:
                row(title, "out of time", "", "", "", "")
            except RuntimeError as error:
                row(title, "not run", "", "", "", error)
            else:
                row(title, f"{mpx / spent:,.0f}", f"{mpx / spent / baseline:,.0f}", *more)


if __name__ == "__main__":
    main()
