"""What a membrane map from any program has to be, and how its values are read."""

import numpy as np

from macs_core.box import Box
from macs_core.errors import require
from macs_core.preprocessing.survey import quick_survey, without_nan
from macs_core.preprocessing.target import Target
from macs_core.types import Array, Bytes
from macs_core.volumes import Volume

WINDOWS = 24
INVERTED = 0.15
"""If a map correlates this much with the brightness of tissue whose membranes are dark, it shows
the inside of cells. Our maps give −0.4 to −0.7."""


def sample_boxes(extent: Box, depth: int = 1) -> list[Box]:
    """Windows at places that follow from the extent alone."""
    limits = np.subtract(extent.shape, (depth - 1, 255, 255)).clip(1)
    starts = np.random.default_rng(0).integers(0, limits, (WINDOWS, 3)) + extent.start
    return [Box.at((z, y, x), (depth, 256, 256)) & extent for z, y, x in starts.tolist()]


def full_scale(membranes: Volume, extent: Box) -> float:
    """The value that stands for a probability of 1: the least of 1, 255 and 65,535 that fits."""
    sample = np.nan_to_num(
        np.concatenate([membranes.read(b) for b in sample_boxes(extent)], axis=None)
    )
    low, high = float(sample.min()), float(sample.max())
    require(
        low >= 0 and high <= 65535,
        f"{membranes.name} holds values from {low:g} to {high:g}, which are no probabilities. "
        "Save the map from 0 to 1, or from 0 to 255.",
    )
    if high == 0 and membranes.dtype.kind != "f":
        return float(min(np.iinfo(sample.dtype).max, 65535))
    return next(scale for scale in (1, 255, 65535) if high <= 1.001 * scale)


def as_bytes(values: Array, full: float) -> Bytes:
    if values.dtype == np.uint8 and full == 255:
        return values
    scaled = np.nan_to_num(values * np.float32(255 / full)).clip(0, 255)
    return np.asarray(scaled + 0.5, np.uint8)


def check_map(target: Target, membranes: Volume) -> None:
    """Refuses the commonest mistakes: a map of the inside of cells, or the image itself."""
    full_scale(membranes, target.extent)
    found = []
    for box in sample_boxes(target.extent)[:8]:
        raw, p = (
            without_nan(v.read(box)[0]).astype(float).ravel() for v in (target.volume, membranes)
        )
        if raw.std() and p.std():
            found.append(np.corrcoef(raw, p)[0, 1])
    if found and np.median(found) > INVERTED and quick_survey(target.volume, 1):
        require(
            target.at_scale(1).survey.bright_membranes,
            f"The map {membranes.name} is high inside cells and low on membranes. It has to be "
            "the probability of membrane: invert it, or take its other channel.",
        )
