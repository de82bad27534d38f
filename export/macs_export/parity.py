"""Does a graph rank patches and draw membranes as PyTorch does in float32?"""

from collections.abc import Sequence

import numpy as np

from macs_core.grid import pool_sum
from macs_core.models.graph import ENTROPY, POOL_PX, PROBABILITY, VARIANCE, score_of
from macs_core.models.manifest import SYMMETRIC_INT8, Parity
from macs_core.preprocessing.sampling import GRID_PX
from macs_core.types import Array
from macs_training.data.crops import Example
from macs_training.data.windows import masks_dice

MIN_SPEARMAN = 0.99
MAX_DICE_DIFFERENCE = 0.003
"""Sound int8 graphs reached 0.9999 and 0.0003 on vnc, so these leave room only for rounding."""
TOLERANCE = {"float32": 0.002, "float16": 0.01, "int8": 0.08, SYMMETRIC_INT8: 0.08}

Outputs = dict[str, Array]


def measure_parity(
    results: Sequence[Outputs],
    expected: Sequence[Outputs],
    windows: Sequence[Example],
    precision: str,
) -> Parity:
    ours, theirs = (_ranks(_patch_scores(outputs)) for outputs in (results, expected))
    same = np.array_equal(ours, theirs)
    with np.errstate(invalid="ignore"):
        spearman = 1.0 if same else np.nan_to_num(np.corrcoef(ours, theirs)[0, 1])
    a, b = (
        masks_dice([o[PROBABILITY] > 127 for o in outputs], windows)
        for outputs in (results, expected)
    )
    return Parity(
        tolerance=TOLERANCE[precision],
        spearman=round(float(spearman), 5),
        dice_difference=round(abs(a - b), 5),
        patches=len(ours),
    )


def passes(parity: Parity) -> bool:
    return parity.spearman >= MIN_SPEARMAN and parity.dice_difference <= MAX_DICE_DIFFERENCE


def _ranks(values: Array) -> Array:
    """Ties share their mean rank. SciPy's statistics would take half a second to import."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[places])


def _patch_scores(outputs: Sequence[Outputs]) -> Array:
    """Of 64 px patches: smaller ones than any queue's, and so the harder test."""
    maps = (score_of(o[ENTROPY], o.get(VARIANCE, 0.0)) for o in outputs)
    return np.concatenate([pool_sum(u, GRID_PX // POOL_PX).ravel() for u in maps])
