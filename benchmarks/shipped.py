"""The shipped model on `test`, `adapt` with the shipped sources, and the ensemble's speed."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch

import macs_deploy
from common import PIXEL_NM, domain, hardware, header, real_sections, row, seconds, timed
from macs_core.models.folder import open_model
from macs_export.ensemble import load_module
from macs_training.data.windows import as_batch
from published import patches


def tested(name, model=None):
    result = macs_deploy.evaluate(domain(name), model=model)
    return f"{result['dice']:.3f}, {result['vi']:.2f}"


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
    parser.add_argument("domains", nargs="*", default=list(PIXEL_NM))
    names = parser.parse_args().domains
    print(hardware())
    header("Dice, VI", "`general`", "After `adapt`", "`adapt`, s")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            spent, _ = timed("adapt", domain(name) / "train/raw", "--out", Path(folder, name))
            row(name, tested(name), tested(name, Path(folder, name)), f"{spent:.0f}")
        ensemble_speed(Path(folder, names[-1], "teacher"), Path(folder))


if __name__ == "__main__":
    main()
