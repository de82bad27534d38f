"""How well one core feeds a runtime, and how a local Ray cluster scales from one worker to two."""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import COMMAND, hardware, header, real_sections, row, timed, write_stack
from macs_deploy.api.jobs import make_plan
from macs_deploy.core.box import Box
from macs_deploy.core.model import open_model
from macs_serving import cells
from macs_serving.inference import infer
from macs_serving.pipeline import Work, Workers
from macs_serving.plan import Options

GPU_BLOCK = (1, 4096, 4096)


def feeding(volume) -> None:
    """The runner copies its pixels, as the feeder does into pinned memory, and answers at once."""
    plan = make_plan(volume, open_model(), cells.OUTPUTS, Options(threads=1))
    answer = {
        n: v.reshape(1, -1, *v.shape[-2:])
        for n, v in infer(plan, Box.of(GPU_BLOCK)).outputs.items()
    }
    staging = np.empty((1, *GPU_BLOCK), np.uint8)
    engine = replace(
        plan.engine, run=lambda pixels: np.copyto(staging, pixels) or answer, expect=id
    )
    header("One core, without inference", "Mpx/s")
    jobs = {
        "Read, test for tissue, normalise, stage": [],
        "The same, and reduce to cells": [lambda result: cells.reduce_to_cells(result, 128)],
    }
    for name, reducers in jobs.items():
        fresh = make_plan(volume, open_model(), cells.OUTPUTS, Options(threads=1))
        fresh, start = replace(fresh, local_engine=engine), time.perf_counter()
        blocks = plan.extent.split(GPU_BLOCK)
        pixels = sum(Workers().compute(fresh, Work(GPU_BLOCK, reducers), blocks, lambda *_: None))
        row(name, f"{pixels / 1e6 / (time.perf_counter() - start):,.0f}")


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
