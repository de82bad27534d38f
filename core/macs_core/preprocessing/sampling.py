"""A bounded random sample of a volume's tissue, whatever the volume's size."""

from collections.abc import Iterator

import numpy as np

from macs_core.box import Box, ceil_div
from macs_core.errors import require
from macs_core.grid import pad_to
from macs_core.preprocessing.view import View
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Bytes
from macs_core.volumes.mask import VolumeMask

MAX_SECTIONS = 64
"""Each new section must be measured, and some formats decode it whole."""
MAX_TRIES = 1 << 16
GRID_PX = 64
"""The sides of a window divide by this, which suits the stride of every network."""


def sample_tissue(
    view: View, count: int, side_px: int, seed: int, extent: Box, mask: VolumeMask | None
) -> list[Bytes]:
    """Up to `count` different normalised windows, in random order, with sides of 64 n model px."""
    step = max(int(32 * view.resampling), 32)

    def window(box: Box) -> Bytes | None:
        if mask and mask.inside(box) is not True:
            return None
        prepared = view.read(box)
        clean = prepared.tissue.mean() > 0.75 and prepared.squares.padded.mean() < 0.02
        return pad_to(prepared.grey, GRID_PX) if clean else None

    for side in (side_px, side_px // 2, side_px // 4):  # Smaller, if the tissue is that narrow.
        found: list[Bytes] = []
        for boxes in _batches(extent, max(int(side * view.resampling), step), count, seed):
            found += [w for w in ordered_map(window, boxes, usable_cores()) if w is not None]
            if len(found) >= count:
                break
        if found:
            break
    require(found, f"Too little tissue was found in {view.volume.name}. Point --roi at some.")
    return [found[i] for i in np.random.default_rng(seed).permutation(len(found))[:count]]


def _batches(extent: Box, side: int, count: int, seed: int) -> Iterator[list[Box]]:
    """Windows of about `side` that tile the sections, drawn without replacement."""
    rng = np.random.default_rng(seed)
    height, width = (n // max(1, round(n / side)) for n in extent.shape[1:])
    tops, lefts = (
        axis[: len(axis) - n + 1 : n] for axis, n in ((extent.y, height), (extent.x, width))
    )
    places = len(tops) * len(lefts)
    at_once = max(MAX_SECTIONS, ceil_div(count, places))
    sections = rng.permutation(extent.z)
    tried = 0
    for first in range(0, len(sections), at_once):
        some = sections[first : first + at_once].tolist()
        draws = rng.choice(
            len(some) * places, min(len(some) * places, MAX_TRIES - tried), replace=False
        )
        tried += len(draws)
        for start in range(0, len(draws), count):
            index = np.unravel_index(
                np.sort(draws[start : start + count]), (len(some), len(tops), len(lefts))
            )
            yield [
                Box.at((some[z], tops[y], lefts[x]), (1, height, width))
                for z, y, x in zip(*index, strict=True)
            ]
