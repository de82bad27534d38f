"""From stored cell scores to a queue."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.types import Array
from macs_serving.cells import CHANNELS
from macs_serving.run import QUEUE_COLUMNS, Patch, Run, Settings, VolumeRecord
from macs_serving.selection.diversity import cluster_orders, suspect
from macs_serving.selection.grid import Grid, best_candidates, uniform

STRATEGIES = ("diverse", "top", "macs", "random")
MAX_K = 9999
MAX_PATCH_PX = 2048
POOL = 2048
"""The least number of candidates that a queue is chosen from."""
POWER = 2.0
"""A candidate counts for its score to this power in a diverse queue."""
NEARBY_NM = 100.0
NEARBY_SECTIONS = 2
"""Sections this close show the same tissue: in nm, or as a count if their thickness is unknown."""


def check_settings(settings: Settings) -> None:
    require_choice("--strategy", settings.strategy, STRATEGIES)
    require(1 <= settings.k <= MAX_K, f"-k is {settings.k}, but must be from 1 to {MAX_K}.")
    require(
        32 <= settings.patch <= MAX_PATCH_PX and settings.patch % 32 == 0,
        f"--patch is {settings.patch}, but must be a multiple of 32, up to {MAX_PATCH_PX}.",
    )
    require(settings.seed >= 0, f"--seed is {settings.seed}, but must not be negative.")
    require(0 <= (settings.nearby or 0) <= 1000, "--nearby must be from 0 to 1000 sections.")


class _Queue:
    """Takes candidates that keep their distance from those already taken."""

    def __init__(self, pool: Array, k: int) -> None:
        self._places = pool[["volume", "z", "row", "column"]].tolist()
        self._sections: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        self.k, self.taken = k, list[int]()

    def take_next(self, order: Iterator[int], nearby: Sequence[int]) -> bool:
        for index in order if len(self.taken) < self.k else ():
            volume, z, row, column = self._places[index]
            cells = [(volume, row + r, column + c) for r in (0, 1) for c in (0, 1)]
            if all(
                abs(z - other) > nearby[volume]
                for c in cells
                for other in self._sections.get(c, ())
            ):
                for cell in cells:
                    self._sections[cell].append(z)
                self.taken.append(index)
                return True
        return False

    def fill(self, orders: Iterable[Iterator[int]], nearby: Sequence[int]) -> None:
        """From each order in turn, until the queue is full or all are spent."""
        while orders := [order for order in orders if self.take_next(order, nearby)]:
            pass


def choose(grids: Sequence[Grid], settings: Settings, earlier: Sequence[Run]) -> list[Patch]:
    """The queue, with the highest score first. It is short only if the volumes run out."""
    k, strategy, seed = settings.k, settings.strategy, settings.seed
    nearby = [_nearby(grid.record, settings) for grid in grids]
    done = [_boxes_in(grid, ((run, p) for run in earlier for p in run.queue)) for grid in grids]
    barred = [[box.grow(0, n) for box in boxes] for boxes, n in zip(done, nearby, strict=True)]

    def key(scores: Array, serial: Array) -> Array:
        if strategy == "random":
            return uniform(serial, seed)
        if strategy == "diverse":  # The best of these keys are a sample weighted by score.
            keys: Array = np.log(uniform(serial, seed)) / (scores + 1e-6) ** POWER
            return keys
        return scores

    # A patch overlaps eight others, so nine candidates a patch always fill the queue.
    pool = best_candidates(grids, key, k if strategy == "macs" else max(9 * k, POOL), barred)
    boxes = [
        grids[v].patch(z, r, c) for v, z, r, c in pool[["volume", "z", "row", "column"]].tolist()
    ]
    queue, same_section = _Queue(pool, k), [0] * len(grids)

    def describe(indices: Sequence[int]) -> Array:
        rows = np.empty((len(indices), len(CHANNELS)))
        volumes = pool["volume"][list(indices)]
        for volume in np.unique(volumes):
            members = np.flatnonzero(volumes == volume).tolist()
            rows[members] = grids[volume].describe([boxes[indices[i]] for i in members])
        return rows

    everything = range(len(pool))
    if strategy == "macs":
        queue.taken = list(everything)
    elif strategy == "diverse" and len(pool):
        rows = describe(everything)
        rejected = [
            _boxes_in(grid, ((run, p) for run in earlier for p in run.rejected())) for grid in grids
        ]
        clean = np.flatnonzero(~suspect(rows, _describe_earlier(grids, rejected)))
        if len(clean):
            weights = (rows[clean, 0] + 1e-6) ** POWER
            orders = cluster_orders(
                rows[clean], weights, pool["serial"][clean], _describe_earlier(grids, done), k, seed
            )
            queue.fill([(int(clean[i]) for i in order) for order in orders], nearby)
            queue.fill([iter(clean.tolist())], same_section)
    queue.fill([iter(everything)] if strategy != "macs" else [], same_section)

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


def _nearby(volume: VolumeRecord, settings: Settings) -> int:
    if settings.nearby is not None:
        return settings.nearby
    return (
        min(max(1, round(NEARBY_NM / volume.section_nm)), 50)
        if volume.section_nm
        else NEARBY_SECTIONS
    )


def _boxes_in(grid: Grid, patches: Iterable[tuple[Run, Patch]]) -> list[Box]:
    return [p.box for run, p in patches if run.volume_of(p).is_same_data(grid.record)]


def _describe_earlier(grids: Sequence[Grid], boxes: Sequence[Sequence[Box]]) -> Array:
    """Earlier patches as this run's model sees them, leaving out any that it did not score."""
    pairs = zip(grids, boxes, strict=True)
    rows = np.concatenate(
        [g.describe([b for b in some if (b & g.extent).size]) for g, some in pairs]
    )
    known: Array = rows[np.isfinite(rows).all(1)]
    return known
