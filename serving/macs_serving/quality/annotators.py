"""Simulated annotators. Each paints a patch from its true mask, as one kind of person would."""

import bioimage_cpp as bic
import numpy as np
from scipy import ndimage

from macs_core.errors import require_choice
from macs_core.labels.painting import Paint, Painted
from macs_core.types import MEMBRANE, NOT_JUDGED, Array, Bytes
from macs_serving.segmentation.agglomeration import segment_image
from macs_serving.segmentation.drawing import distance_to_boundaries, label_of, nearest_cells
from macs_serving.segmentation.fragments import watershed

BRUSH_PX = 3
WOBBLE_PX = 1.0
"""The standard deviation of a hand's smooth error, and of each patch's offset."""
BAD_EVERY = 8
NOTICED_PX = 30
"""Nobody clicks on a smaller piece."""


def _length_px(truth: Bytes) -> int:
    return int((distance_to_boundaries(nearest_cells(truth)) < 1).sum() // 2)


def _smooth_noise(shape: tuple[int, ...], sigma_px: float, rng: np.random.Generator) -> Array:
    noise = ndimage.gaussian_filter(rng.normal(size=shape), sigma_px, mode="wrap")
    return np.asarray((noise - noise.mean()) / noise.std())


def exact(truth: Bytes, membranes: Bytes, number: int, rng: np.random.Generator) -> Painted:
    return Painted(truth, _length_px(truth))


def brush(truth: Bytes, membranes: Bytes, number: int, rng: np.random.Generator) -> Painted:
    """Centre lines with a thin brush and an unsteady hand."""
    places = [
        axis + WOBBLE_PX * (_smooth_noise(truth.shape, 10, rng) + rng.normal())
        for axis in np.indices(truth.shape)
    ]
    cells = ndimage.map_coordinates(nearest_cells(truth), places, order=0, mode="nearest")
    edges = (np.diff(cells, axis=0, append=cells[-1:]) != 0) | (
        np.diff(cells, axis=1, append=cells[:, -1:]) != 0
    )
    line = ndimage.binary_dilation(edges, iterations=BRUSH_PX // 2) * np.uint8(MEMBRANE)
    return Painted(np.where(truth == NOT_JUDGED, truth, line), _length_px(truth))


def clicks(truth: Bytes, membranes: Bytes, number: int, rng: np.random.Generator) -> Painted:
    """Joins and splits the model's segments, so it cannot draw what no fragment has found."""
    fragments, cells = watershed(membranes, None, 1).astype(int), nearest_cells(truth)
    shared = np.zeros((fragments.max() + 1, cells.max() + 1))
    np.add.at(shared, (fragments, cells), np.where(truth == 0, 1, 1e-3))
    wanted = bic.segmentation.label((shared.argmax(1) + 1)[fragments], connectivity=1)
    # Each piece beyond a segment's first takes a split, and each beyond a cell's first a join.
    both = np.reshape([segment_image(membranes), wanted], (2, -1))
    pieces, sizes = np.unique(both, axis=1, return_counts=True)
    pieces = pieces[:, sizes >= NOTICED_PX]
    count = sum(pieces.shape[1] - len(set(side)) for side in pieces)
    return Painted(label_of(wanted, membranes), clicks=count)


def careless(truth: Bytes, membranes: Bytes, number: int, rng: np.random.Generator) -> Painted:
    """Exact, but for one patch in eight. That misses half of its membranes, and has false ones."""
    if number % BAD_EVERY:
        return exact(truth, membranes, number, rng)
    astray = _smooth_noise(truth.shape, 12, rng) > 0
    return Painted(np.where(astray, truth[::-1, ::-1], truth), _length_px(truth))


ANNOTATORS: dict[str, Paint] = {f.__name__: f for f in (exact, brush, clicks, careless)}


def annotator_named(name: str) -> Paint:
    require_choice("--annotator", name, ANNOTATORS)
    return ANNOTATORS[name]
