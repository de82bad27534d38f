"""From segments that a person has accepted, to a label that a network can learn."""

import numpy as np
from scipy import ndimage

from macs_core.labels.lines import label_around
from macs_core.types import Array, Bytes


def distance_to_boundaries(segments: Array) -> Array:
    """In pixels. A boundary runs between two pixels, which both lie at 0.5."""
    beside = ndimage.maximum_filter(
        segments, footprint=(cross := ndimage.generate_binary_structure(2, 1))
    )
    on_it = beside != ndimage.minimum_filter(segments, footprint=cross)
    if not on_it.any():
        return np.full(segments.shape, np.inf)
    return np.asarray(ndimage.distance_transform_edt(~on_it) + 0.5)


def label_of(segments: Array, membranes: Bytes, resampling: float = 1.0) -> Bytes:
    """`membranes` is the model's map, and `resampling` its pixels along one of the model's."""
    return label_around(distance_to_boundaries(segments) / resampling, membranes)


def nearest_cells(label: Bytes) -> Array:
    """A label's cells, each grown to the middle of its membranes."""
    cells = ndimage.label(label == 0)[0]
    nearest = ndimage.distance_transform_edt(
        cells == 0, return_distances=False, return_indices=True
    )
    return np.asarray(cells[tuple(nearest)])
