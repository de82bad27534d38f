"""The shipped model on `test`, `adapt` with the shipped sources, and the ensemble's speed."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
import torch

import macs_deploy
from common import (
    domain,
    hardware,
    header,
    real_sections,
    remembered,
    row,
    seconds,
    timed,
    work_folder,
)
from macs_core.models.folder import open_model
from macs_export.ensemble import load_module
from macs_training.data.windows import as_batch
from published import patches


def tested(name, model=None):
    result = macs_deploy.evaluate(domain(name), model=model)
    return [result["dice"], result["vi_segments"]]


def adapted(name, seed, folder):
    spent, _ = timed("adapt", domain(name) / "train/raw", "--out", folder, "--seed", seed)
    return [*tested(name, folder), spent]


@torch.no_grad()
def ensemble_speed(teacher: Path, folder: Path) -> None:
    """The fused graph as a whole command; the same members one by one on a sample of patches."""
    sections = np.stack(list(real_sections(4)))
    tifffile.imwrite(folder / "volume.tif", sections, photometric="minisblack")
    spent, _ = timed(
        "predict", folder / "volume.tif", "--model", teacher, "--out", folder / "p.zarr"
    )
    members, grid = load_module(open_model(teacher)).members, patches(sections[0])

    def one_by_one(some):
        return [member(as_batch(patch)) for member in members for patch in some]

    one_by_one(grid[:4])
    slow = sections[0].size / (seconds(one_by_one, grid[:96]) * len(grid) / 96) / 1e6
    fast = sections.size / spent / 1e6
    print(
        f"\n{len(members)} sources, Mpx/s: fused {fast:.1f}, alone {slow:.2f}, {fast / slow:.1f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    work_folder(parser)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--speed", action="store_true", help="also time the last ensemble")
    a = parser.parse_args()
    print(hardware())
    header("Dice, `vi_segments`", "`general`", "After `adapt`", "The largest rise", "`adapt`, s")
    for name in a.domains:
        folders = {seed: a.work / name / str(seed) / "from-shipped" for seed in a.seeds}
        dice, vi, spent = np.transpose(
            [
                remembered(f.with_suffix(".json"), partial(adapted, name, n, f))
                for n, f in folders.items()
            ]
        )
        before, after = tested(name), (dice.mean(), vi.mean())
        cells = ("{:.3f}, {:.3f}".format(*pair) for pair in (before, after))
        row(name, *cells, f"{vi.max() - before[1]:+.3f}", f"{np.median(spent):.0f}")
    if a.speed:
        with tempfile.TemporaryDirectory() as folder:
            ensemble_speed(folders[a.seeds[0]] / "teacher", Path(folder))


if __name__ == "__main__":
    main()
