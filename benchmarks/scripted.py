"""A simulated annotator, who knows a patch's true cells and has only the page's tools."""

import numpy as np
from scipy import ndimage
from skimage import graph, measure

from macs_serving.segmentation.drawing import distance_to_boundaries, nearest_cells

NOTICED_PX = 40
"""A smaller mistake is left alone."""
WOBBLE_PX = 1.0
JOIN, SPLIT, NOT_A_CELL = "1", "2", "5"
"""The tools' keys."""


def mistakes(segments, marked, truth):
    """Each as its area, a tool, and the region to use that on. The largest comes first."""
    cells = nearest_cells(truth)
    shared = np.zeros((segments.max() + 1, cells.max() + 1))
    np.add.at(shared, (segments, cells), (truth == 0) & ~marked)
    main, found = shared.argmax(1), []
    for segment in np.unique(segments[~marked]):
        region = segments == segment
        if (truth[region] > 0).mean() > 0.85:
            found.append((region.sum() / 4, NOT_A_CELL, region))
            main[segment] = 0
        for cell in np.flatnonzero(shared[segment] >= NOTICED_PX) if main[segment] else ():
            if cell != main[segment]:
                # Before any join, which would carry the stray piece along.
                found.append((2 * shared[segment, cell], SPLIT, region & (cells == cell)))
    for cell in np.unique(main[main > 0]):
        members = np.flatnonzero((main == cell) & (shared[:, cell] > 0))
        parts, count = ndimage.label(np.isin(segments, members))
        for region in (parts == n + 1 for n in range(count)):
            sizes = shared[np.unique(segments[region]), cell]
            found.append((sizes.sum() - sizes.max(), JOIN, region))
    return sorted((m for m in found if m[0] >= NOTICED_PX), key=lambda mistake: -mistake[0])


def stroke_for(tool, region, segments, rng):
    """Its points, as x and y."""
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    if tool == NOT_A_CELL:
        path = [ndimage.maximum_position(depth)]
    elif tool == JOIN:
        stops = ndimage.maximum_position(depth, segments, np.unique(segments[region]))
        cost, path = np.where(region, 1 + 20 / (1 + depth), -1), [stops.pop()]
        while stops:
            stops.sort(key=lambda stop: -np.hypot(*np.subtract(stop, path[-1])))
            path += graph.route_through_array(cost, path[-1], stops.pop())[0]
    else:
        path = _missed_boundary(region, segments)
        shake = ndimage.gaussian_filter1d(rng.normal(size=path.shape), 8, axis=0)
        path = path + WOBBLE_PX * shake / (shake.std() or 1)
    return [(x + 0.5, y + 0.5) for y, x in [*path[::3], path[-1]]]


def _missed_boundary(piece, segments):
    """The longest stretch of the piece's outline on which the page shows no boundary yet."""
    outline = max(measure.find_contours(np.pad(piece, 1), 0.5), key=len) - 1
    shown = np.pad(distance_to_boundaries(segments)[1:-1, 1:-1] < 1, 1, constant_values=True)
    known = shown[tuple(outline.round().astype(int).clip(0, np.subtract(piece.shape, 1)).T)]
    if known.all() or not known.any():
        return outline
    outline, known = (np.roll(values, -known.argmax(), 0) for values in (outline, known))
    stretches = ndimage.label(~known)[0]
    return outline[stretches == 1 + np.bincount(stretches)[1:].argmax()]
