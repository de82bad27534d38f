"""From stored quadrant scores to a queue."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from macs_core.box import Box
from macs_core.runs.folder import QUEUE_COLUMNS
from macs_core.runs.record import Patch, Settings, VolumeRecord
from macs_core.types import Array
from macs_serving.scoring.diversity import cluster_orders, suspect
from macs_serving.scoring.quadrants import CHANNELS
from macs_serving.scoring.score_grid import ScoreGrid, best_candidates, uniform

POOL = 2048
"""The least number of candidates that a queue is chosen from."""
MAX_CLUSTERED = 4 * POOL
POWER = 2.0
"""A candidate counts for its score to this power in a diverse queue."""
NEARBY_NM = 100.0
NEARBY_SECTIONS = 2
"""Sections this close show the same tissue: in nm, or as a count if their thickness is unknown."""


@dataclass
class Past:
    """One volume's patches in earlier rounds."""

    queued: list[Box] = field(default_factory=list)
    rejected: list[Box] = field(default_factory=list)


class _Queue:
    """Takes candidates that keep their distance from those already taken."""

    def __init__(self, places: Sequence[tuple[int, int, int, int]], k: int) -> None:
        self._places = places
        self._sections: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        self.k, self.taken = k, list[int]()

    def take_next(self, order: Iterator[int], nearby: int) -> bool:
        for index in order if len(self.taken) < self.k else ():
            volume, z, row, column = self._places[index]
            quadrants = [(volume, row + r, column + c) for r in (0, 1) for c in (0, 1)]
            if all(
                abs(z - other) > nearby for c in quadrants for other in self._sections.get(c, ())
            ):
                for quadrant in quadrants:
                    self._sections[quadrant].append(z)
                self.taken.append(index)
                return True
        return False

    def fill(self, orders: Iterable[Iterator[int]], nearby: int = 0) -> None:
        """From each order in turn, until the queue is full or all are spent."""
        while orders := [order for order in orders if self.take_next(order, nearby)]:
            pass


def choose(
    grids: Sequence[ScoreGrid], settings: Settings, pasts: Sequence[Past] = ()
) -> list[Patch]:
    """The queue, with the highest score first. It is short only if the volumes run out."""
    k, strategy, seed = settings.k, settings.strategy, settings.seed
    pasts = pasts or [Past() for _ in grids]
    done = [past.queued for past in pasts]
    barred = [
        [box.grow(0, _same_tissue_sections(grid.record, settings)) for box in boxes]
        for grid, boxes in zip(grids, done, strict=True)
    ]

    def key(scores: Array, serial: Array) -> Array:
        if strategy == "random":
            return uniform(serial, seed)
        if strategy == "diverse":  # The best of these keys are a sample weighted by score.
            keys: Array = np.log(uniform(serial, seed)) / _weights(scores)
            return keys
        return scores

    # A patch overlaps eight others, so nine candidates a patch always fill the queue.
    pool = best_candidates(grids, key, k if strategy == "macs" else max(9 * k, POOL), barred)
    places = pool[["volume", "z", "row", "column"]].tolist()
    boxes = [grids[volume].patch(z, row, column) for volume, z, row, column in places]
    queue = _Queue(places, k)

    def describe(indices: Sequence[int]) -> Array:
        rows = np.empty((len(indices), len(CHANNELS)))
        volumes = pool["volume"][list(indices)]
        for volume in np.unique(volumes):
            members = np.flatnonzero(volumes == volume).tolist()
            rows[members] = grids[volume].describe([boxes[indices[i]] for i in members])
        return rows

    everything = range(len(pool))
    if strategy == "diverse" and len(pool):
        rows = describe(everything)
        rejected = [past.rejected for past in pasts]
        clean = np.flatnonzero(~suspect(rows, _describe_earlier(grids, rejected)))
        if len(some := clean[:MAX_CLUSTERED]):
            centres, serial = _describe_earlier(grids, done), pool["serial"][some]
            orders = cluster_orders(rows[some], _weights(rows[some, 0]), serial, centres, k, seed)
            # A count, and not a distance in nm: a file then gives one queue with or without sizes.
            spacing = NEARBY_SECTIONS if settings.nearby is None else settings.nearby
            queue.fill([map(int, some[order]) for order in orders], spacing)
            queue.fill([map(int, clean)])
    if strategy == "macs":
        queue.taken = list(everything)
    else:
        queue.fill([iter(everything)])

    patches: list[Patch] = []
    for i, row in sorted(
        zip(queue.taken, describe(queue.taken), strict=True), key=lambda p: -p[1][0]
    ):
        (z, y, x), (_, height, width) = boxes[i].start, boxes[i].shape
        score, entropy, variance = (float(f"{value:.6g}") for value in row[:3])
        name = grids[pool["volume"][i]].record.name
        values = len(patches) + 1, z, y, x, height, width, score, entropy, variance, name
        patches.append(Patch.model_validate(dict(zip(QUEUE_COLUMNS, values, strict=True))))
    return patches


def _weights(scores: Array) -> Array:
    return np.asarray((scores + 1e-6) ** POWER)


def _same_tissue_sections(volume: VolumeRecord, settings: Settings) -> int:
    if settings.nearby is not None:
        return settings.nearby
    if not volume.section_nm:
        return NEARBY_SECTIONS
    return min(max(1, round(NEARBY_NM / volume.section_nm)), 50)


def _describe_earlier(grids: Sequence[ScoreGrid], boxes: Sequence[Sequence[Box]]) -> Array:
    """Earlier patches as this run's model sees them, leaving out any that it did not score."""
    pairs = zip(grids, boxes, strict=True)
    rows = np.concatenate(
        [g.describe([b for b in some if (b & g.extent).size]) for g, some in pairs]
    )
    known: Array = rows[np.isfinite(rows).all(1)]
    return known
