"""Whole commands, through the CLI and Python, beside the published method and the bare network."""

import argparse
import statistics
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import tifffile

import macs_deploy
from common import data, hardware, header, real_sections, row, seconds, timed
from macs_deploy.core.model import open_model
from macs_deploy.core.threads import ordered_map, usable_cores
from macs_serving.cells import OUTPUTS
from macs_serving.runtimes import DEVICES, open_runner
from published import published_rate


def bare_rate(section, runtime, precision) -> float:
    threads = usable_cores()
    runner = open_runner(open_model().graph(precision), OUTPUTS, threads, runtime)
    block = np.ascontiguousarray(section[None, None, :2048, :2048])
    for blocks in (2 * threads, 8 * threads):  # The first pass warms up.
        spent = seconds(list, ordered_map(runner, [block] * blocks, threads))
    return blocks * block.size / 1e6 / spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", type=int, default=32, help="of 4096²; 32 are 537 Mpx")
    sections = parser.parse_args().sections
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        names = (Path(folder) / str(n) for n in count())
        small, large = data() / "files/isbi-stack.tif", Path(folder) / "large.tif"
        shape = (sections, 4096, 4096)
        tifffile.imwrite(large, real_sections(sections), shape=shape, dtype="u1", bigtiff=True)
        section, mpx = next(real_sections(1)), np.prod(shape) / 1e6
        jobs = {
            "score": ("score", ""),
            "predict to Zarr": ("predict", ".zarr"),
            "predict to TIFF": ("predict", ".tif"),
        }

        def through_cli(command, suffix, volume):
            return timed(command, volume, "--out", f"{next(names)}{suffix}")[0]

        def through_python(command, suffix, volume):
            return seconds(getattr(macs_deploy, command), volume, out=f"{next(names)}{suffix}")

        baseline = published_rate(section)
        header("Job", "3.9 Mpx, s", f"{mpx:,.0f} Mpx, s", "Mpx/s", "× published")
        row("published method", "", "", f"{baseline:.4f}", 1)
        for name, job in jobs.items():
            for interface, function in {"CLI": through_cli, "Python": through_python}.items():
                run = partial(function, *job)
                short, long = statistics.median(run(small) for _ in range(3)), run(large)
                rate = mpx / long
                row(
                    f"{name}, {interface}",
                    f"{short:.2f}",
                    f"{long:.1f}",
                    f"{rate:.1f}",
                    f"{rate / baseline:,.0f}",
                )
        for runtime in DEVICES:
            for precision in ("int8", "float32"):
                rate = bare_rate(section, runtime, precision)
                row(
                    f"bare graph, {runtime} {precision}",
                    "",
                    "",
                    f"{rate:.1f}",
                    f"{rate / baseline:,.0f}",
                )
        print(f"\n--help: {statistics.median(timed('--help')[0] for _ in range(7)):.2f} s")


if __name__ == "__main__":
    main()
