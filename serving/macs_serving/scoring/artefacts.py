"""Tells folds, dirt, cracks and blur from tissue that merely looks unusual.

Myelin is as dark and smooth as a fold, and a blood vessel as bright as a crack. But tissue goes on
in the neighbouring sections, and an accident of one section does not. The figures were chosen on
`train` images with planted artefacts, of which they find nine in ten, at the cost of one sound
patch in thirty.
"""

from typing import NamedTuple, Self

import numpy as np

from macs_core.box import Box, ceil_div
from macs_core.grid import neighbourhood_sum, pool_sum, repeat, window_sum
from macs_core.preprocessing.prepared import Prepared
from macs_core.preprocessing.tissue import SQUARE_PX
from macs_core.types import Array, Mask
from macs_serving.inference.plan import Plan

STEP_PX = 4
MARGIN_PX = 64
DRIFT_PX = 16
"""How far tissue may move from one section to the next. All three are in model pixels."""
LARGEST_SHARE = 0.005
"""Of a patch, that may be unusual and absent from both neighbours."""


class Limits(NamedTuple):
    """Beyond these, a spot is unusual. All but 0.1% of sound tissue lies within `STRICT`."""

    dark: float
    bright: float
    smooth: float
    """Its grain, as a share of the grain around it."""
    overlap: float
    """Smooth spots count as dark below `DIM` plus this, and as bright above `DIM` less this."""


STRICT = Limits(dark=40, bright=215, smooth=0.38, overlap=0)
LENIENT = Limits(dark=48, bright=205, smooth=0.5, overlap=10)
"""For the neighbours, so that tissue which is just past a limit is still found in them."""
DIM = 80


class Spots(NamedTuple):
    """A piece of a section, in steps of `STEP_PX`. Each value is a mean over 3 × 3 of those."""

    grey: Array
    grain: Array
    """Relative to the piece's grainier parts, so it suits any microscope."""
    imaged: Mask

    @classmethod
    def of(cls, piece: Prepared) -> Self:
        grey = piece.grey.astype(np.float32)
        down, across = (np.diff(grey, axis=a, append=grey.take([-2], a)) for a in (0, 1))
        mean, grain = (
            neighbourhood_sum(np.pad(pool_sum(values, STEP_PX), 1, "edge"))[1:-1, 1:-1]
            / (3 * STEP_PX) ** 2
            for values in (grey, np.abs(down) + np.abs(across) + 0.5)
        )
        imaged = ~repeat(piece.squares.empty, SQUARE_PX // STEP_PX)[: len(mean), : mean.shape[1]]
        return cls(mean, grain / np.percentile(grain, 80), imaged)

    def unusual(self, limits: Limits) -> Mask:
        """(2, y, x): the dark spots, and the bright ones."""
        smooth = self.grain < limits.smooth
        dark = (self.grey < limits.dark) | (smooth & (self.grey < DIM + limits.overlap))
        bright = (self.grey > limits.bright) | (smooth & (self.grey >= DIM - limits.overlap))
        return np.array([dark, bright])


def has_artefact(plan: Plan, patch: Box) -> bool:
    resampling = plan.view.resampling
    around = patch.grow(int(MARGIN_PX * resampling), sections=1)
    around = around.snap(max(1, int(SQUARE_PX * resampling))) & plan.volume.box
    prepared = plan.view.prepare(plan.volume.read(around), around)
    pieces = {z: Spots.of(prepared[n]) for n, z in enumerate(around.z)}
    lone = pieces.pop(patch.z.start).unusual(STRICT)
    for neighbour in pieces.values():
        seen = neighbour.unusual(LENIENT) & neighbour.imaged
        lone &= [window_sum(kind, DRIFT_PX // STEP_PX) == 0 for kind in seen]
    rows, columns = (
        slice(int(s.start / resampling) // STEP_PX, ceil_div(int(s.stop / resampling), STEP_PX))
        for s in patch.within(around)[1:]
    )
    return bool(lone[:, rows, columns].max(0).mean() > LARGEST_SHARE)
