"""From stored quadrant scores to a queue."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from macs_core.box import Box
from macs_core.runs.folder import QUEUE_COLUMNS
from macs_core.runs.record import NEARBY_SECTIONS, Patch, Settings
from macs_core.types import Array
from macs_serving.scoring.diversity import Cover, Looks, like_rejected
from macs_serving.scoring.quadrants import CHANNELS
from macs_serving.scoring.score_grid import ScoreGrid, best_candidates, uniform

POOL = 1024
"""The least number of candidates that a queue is chosen from, and the most that `Cover` weighs."""
MAX_COVERING = 128
"""By then every kind of tissue is covered, and a longer queue goes on with a plain sample."""
POWER = 2.0
"""A diverse queue's candidates are drawn with chances that follow their score to this power."""
SPARE_LOOKS = 64
"""With four for each patch, the most artefacts that are passed over. A volume that has more is
made of them, and then its queue is better full than empty."""

Located = Sequence[tuple[int, Box]]
"""Patches, each with its volume's number."""
Screen = Callable[[int, Box], bool]
"""From a volume's number and a patch in it to whether that holds an artefact."""


@dataclass
class Past:
    """One volume's patches in earlier rounds."""

    queued: list[Box] = field(default_factory=list)
    rejected: list[Box] = field(default_factory=list)
    reserved: list[Box] = field(default_factory=list)
    """An audit's. They are kept out too, but have taught the model nothing."""


class _Queue:
    """Takes candidates that keep their distance from those already taken."""

    def __init__(self, places: Sequence[tuple[int, int, int, int]], k: int) -> None:
        self._places = places
        self._sections: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        self.k, self.taken = k, list[int]()

    def has_room_for(self, index: int, nearby: int = 0) -> bool:
        z = self._places[index][1]
        others = (other for q in self._quadrants(index) for other in self._sections.get(q, ()))
        return all(abs(z - other) > nearby for other in others)

    def take(self, index: int) -> None:
        for quadrant in self._quadrants(index):
            self._sections[quadrant].append(self._places[index][1])
        self.taken.append(index)

    def fill(
        self, order: Iterable[int], nearby: int = 0, allowed: Callable[[int], bool] = lambda _: True
    ) -> None:
        for index in order:
            if len(self.taken) == self.k:
                return
            if self.has_room_for(index, nearby) and allowed(index):
                self.take(index)

    def _quadrants(self, index: int) -> list[tuple[int, int, int]]:
        volume, _, row, column = self._places[index]
        return [(volume, row + r, column + c) for r in (0, 1) for c in (0, 1)]


def choose(
    grids: Sequence[ScoreGrid],
    settings: Settings,
    pasts: Sequence[Past] = (),
    screen: Screen = lambda volume, box: False,
) -> list[Patch]:
    """The queue, with the highest score first. It is short only if the volumes run out."""
    k, strategy, seed = settings.k, settings.strategy, settings.seed
    pasts = pasts or [Past() for _ in grids]
    kept_out = [past.queued + past.reserved for past in pasts]
    barred = [
        [grid.record.same_tissue(box, settings.nearby) for box in boxes]
        for grid, boxes in zip(grids, kept_out, strict=True)
    ]

    def key(scores: Array, serial: Array) -> Array:
        if strategy == "random":  # An audit must not repeat a random queue of the same seed.
            return uniform(serial, seed + (settings.audit << 32))
        if strategy == "diverse":  # The best of these keys are a sample weighted by score.
            keys: Array = np.log(uniform(serial, seed)) / _weights(scores)
            return keys
        return scores

    # A patch overlaps eight others, so nine candidates a patch always fill the queue.
    pool = best_candidates(grids, key, k if strategy == "macs" else max(9 * k, POOL), barred)
    places = pool[["volume", "z", "row", "column"]].tolist()
    located = [(volume, grids[volume].patch(*corner)) for volume, *corner in places]
    queue = _Queue(places, k)
    if strategy == "diverse" and places:
        looks, (earlier, rejected) = _looks(grids, located), _looks_of_the_past(grids, pasts)
        # A count, and not a distance in nm: a file then gives one queue with or without sizes.
        nearby = NEARBY_SECTIONS if settings.nearby is None else settings.nearby
        unwanted, found = like_rejected(looks, rejected), dict[int, bool]()
        cover = Cover(looks[:POOL], _stand_for(pool["key"][:POOL], looks.scores[:POOL]), earlier)

        def is_sound(index: int) -> bool:
            if index not in found and not unwanted[index]:
                patience = sum(found.values()) < 4 * k + SPARE_LOOKS
                found[index] = patience and screen(*located[index])
                if found[index] and index < POOL:
                    cover.shun(index)
            return not (unwanted[index] or found[index])

        while len(queue.taken) < min(k, MAX_COVERING):
            order = (i for i in cover.best_first().tolist() if queue.has_room_for(i, nearby))
            if (best := next(filter(is_sound, order), None)) is None:
                break
            queue.take(best)
            cover.pick(best)
        for distance in nearby, 0:
            queue.fill(range(len(pool)), distance, is_sound)
    if strategy == "macs":
        queue.taken = list(range(len(pool)))
    else:
        queue.fill(range(len(pool)))
    return _as_patches(grids, [located[i] for i in queue.taken])


def _as_patches(grids: Sequence[ScoreGrid], located: Located) -> list[Patch]:
    rows = _by_volume(grids, located, ScoreGrid.describe, np.empty((len(located), len(CHANNELS))))
    patches: list[Patch] = []
    for (volume, box), row in sorted(zip(located, rows, strict=True), key=lambda p: -p[1][0]):
        (z, y, x), (_, height, width) = box.start, box.shape
        score, entropy, variance = (float(f"{value:.6g}") for value in row[:3])
        name = grids[volume].record.name
        values = len(patches) + 1, z, y, x, height, width, score, entropy, variance, name
        patches.append(Patch.model_validate(dict(zip(QUEUE_COLUMNS, values, strict=True))))
    return patches


def _weights(scores: Array) -> Array:
    return np.asarray((scores + 1e-6) ** POWER)


def _stand_for(keys: Array, scores: Array) -> Array:
    """For each candidate, one over the chance that its key was as good as the worst one kept."""
    if len(keys) < POOL:
        return np.ones(len(keys))
    return np.asarray(-1 / np.expm1(keys[-1] * _weights(scores)))


def _by_volume(
    grids: Sequence[ScoreGrid],
    located: Located,
    read: Callable[[ScoreGrid, Sequence[Box]], Array],
    rows: Array,
) -> Array:
    """Fills `rows`, whose last axis but one has a place for each patch."""
    for volume in {volume for volume, _ in located}:
        members = [i for i, (its, _) in enumerate(located) if its == volume]
        rows[..., members, :] = read(grids[volume], [located[i][1] for i in members])
    return rows


def _looks(grids: Sequence[ScoreGrid], located: Located) -> Looks:
    rows = np.empty((3, len(located), len(CHANNELS)))
    _by_volume(grids, located, ScoreGrid.describe, rows[0])
    _by_volume(grids, located, ScoreGrid.surroundings, rows[1:])
    return Looks(*rows)


def _looks_of_the_past(grids: Sequence[ScoreGrid], pasts: Sequence[Past]) -> list[Looks]:
    """Of the queued patches and the rejected ones, as this run's model sees them. Any that it did
    not score are left out."""
    found = []
    for kind in [past.queued for past in pasts], [past.rejected for past in pasts]:
        located = [(n, box) for n, some in enumerate(kind) for box in some]
        looks = _looks(grids, [(n, box) for n, box in located if (box & grids[n].extent).size])
        found.append(looks[np.isfinite(looks.own + looks.around).all(1)])
    return found
