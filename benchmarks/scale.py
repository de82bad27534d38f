"""Time and peak memory on large volumes, and of selection on the score grid of a 10 TB volume."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

from common import hardware, header, real_sections, row, timed
from macs_core.box import Box
from macs_core.runs.record import Settings, VolumeRecord
from macs_serving.scoring.quadrants import CHANNELS
from macs_serving.scoring.score_grid import ScoreGrid
from macs_serving.scoring.selection import choose
from macs_serving.scoring.store import create_scores, file_shape

TEN_TB = (2328, 65536, 65536)


def stack(folder: Path, gpx: float, every: int) -> tuple[Path, float]:
    """A folder of 4096² sections. Hard links repeat 16 of them, to spare the disk."""
    count = round(gpx * 1e9 / 4096**2)
    for z, section in enumerate(real_sections(16)):
        tifffile.imwrite(folder / f"{z}.tif", section * (z % every == 0))
    for z in range(16, count):
        os.link(folder / f"{z % 16}.tif", folder / f"{z}.tif")
    return folder, count * 4096**2


def single_section(folder: Path, side: int = 40_000) -> tuple[Path, float]:
    """In compressed strips of the full width, the layout that needs the most memory."""
    band = np.tile(next(real_sections(1)), (1, 10))[:, :side]
    image = np.lib.format.open_memmap(folder / "raw.npy", "w+", "u1", (side, side))
    for top in range(0, side, len(band)):
        image[top : top + len(band)] = band[: side - top]
    tifffile.imwrite(
        folder / "section.tif",
        image,
        compression="zstd",
        compressionargs={"level": 1},
        bigtiff=True,
    )
    return folder / "section.tif", side**2


def synthetic_grid(path: Path) -> None:
    """One shard of random quadrants, linked into every place of the grid."""
    store = create_scores(path, TEN_TB, 128)
    depth, *plane = file_shape(store)
    values = np.random.default_rng(0).random((len(CHANNELS), depth, *plane), np.float32)
    values[3] = 1
    store[:, :depth].write(values).result()
    for z in range(1, -(-TEN_TB[0] // depth)):
        shutil.copytree(path / "c/0/0", path / f"c/0/{z}", copy_function=os.link)


def select(path: Path) -> None:
    record = VolumeRecord(name="synthetic", format="", shape=TEN_TB, roi=str(Box.of(TEN_TB)))
    assert len(choose([ScoreGrid(record, path, 128)], Settings(), [])) == 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["2", "20", "section", "selection"])
    parser.add_argument("--every", type=int, default=1, help="leave all but each nth section blank")
    parser.add_argument("--select", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.select:
        return select(arguments.select)
    print(hardware())
    header("Input", "Job", "s", "Mpx/s", "Peak MB")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as outputs:
            if case == "selection":
                synthetic_grid(Path(inputs))
                spent, peak = timed("--select", inputs, command=[sys.executable, __file__])
                row("scores of 10 TB", "selection", f"{spent:.0f}", "", f"{peak:.0f}")
                continue
            volume, pixels = (
                single_section(Path(inputs))
                if case == "section"
                else stack(Path(inputs), float(case), arguments.every)
            )
            for command, out in {"score": "run", "predict": "out.zarr"}.items():
                spent, peak = timed(command, volume, "--out", Path(outputs) / out)
                name = "one 40,000² section" if case == "section" else f"{case} Gpx"
                row(name, command, f"{spent:.0f}", f"{pixels / 1e6 / spent:.1f}", f"{peak:.0f}")


if __name__ == "__main__":
    main()
