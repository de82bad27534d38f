"""How well one core feeds a runtime, and how a local Ray cluster scales from one worker to two."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from common import COMMAND, hardware, header, real_sections, row, timed, write_stack
from macs_core.box import Box
from macs_core.models.folder import open_model
from macs_core.models.graph import PIXELS, SCORING_OUTPUTS
from macs_core.preprocessing.target import Target
from macs_serving.blocks.task import BlockGrid
from macs_serving.blocks.workers import Workers
from macs_serving.inference.plan import Plan
from macs_serving.inference.result import infer
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.task import Inference
from macs_serving.scoring.quadrants import reduce_to_quadrants

GPU_BLOCK = (1, 4096, 4096)


def feeding(volume) -> None:
    """The runner copies its pixels, as a GPU lane does into pinned memory, and answers at once."""
    plan = Plan.of(Target.open(volume), open_model())
    real = plan.open_engine(SCORING_OUTPUTS, Choice(), 1)
    answer = infer(plan, real.run, Box.of(GPU_BLOCK))[0].outputs
    staging = np.empty((1, *GPU_BLOCK), np.uint8)
    header("One core, without inference", "Mpx/s")
    jobs = {
        "Read, test for tissue, stage": [],
        "The same, and reduce to quadrants": [lambda result: reduce_to_quadrants(result, 128)],
    }
    for name, reducers in jobs.items():
        fresh = Plan.of(plan.target, plan.model)  # It has not surveyed any section yet.
        task, start = Inference(fresh, SCORING_OUTPUTS, reducers, real.choice), time.perf_counter()
        task.start_as_helper({"run": lambda inputs: np.copyto(staging, inputs[PIXELS]) or answer})
        list(
            Workers(1).compute(
                task, BlockGrid(plan.volume.box, GPU_BLOCK, plan.with_halo), GPU_BLOCK
            )
        )
        row(name, f"{plan.volume.box.size / 1e6 / (time.perf_counter() - start):,.0f}")


def scaling(volume, cores, mpx) -> None:
    header(f"Whole command on {mpx:,.0f} Mpx", "s", "Mpx/s", "× one worker")
    times = []
    for count in (1, 2):
        pinned = ["taskset", "-c", ",".join(map(str, cores[:count])), *COMMAND]
        out = volume.with_name(f"run-{count}")
        times += timed("score", volume, "--cluster", "local", "--out", out, command=pinned)[:1]
        row(
            f"Workers of one core: {count}",
            f"{times[-1]:.0f}",
            f"{mpx / times[-1]:.1f}",
            f"{times[0] / times[-1]:.2f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["feeding", "scaling"])
    parser.add_argument("--sections", type=int, default=400, help="of 4096²")
    a = parser.parse_args()
    print(hardware())
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        volume = Path(folder) / "large.tif"
        write_stack(volume, real_sections(a.sections), a.sections)
        if "scaling" in a.parts:
            scaling(volume, cores, a.sections * 4096**2 / 1e6)
        if "feeding" in a.parts:
            os.sched_setaffinity(0, cores[:1])
            feeding(volume)


if __name__ == "__main__":
    main()
