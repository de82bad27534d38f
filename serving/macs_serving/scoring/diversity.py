"""Picks a few patches that together stand for a volume's tissue, the rare kinds included.

Each candidate is a point, made of how it looks and how its surroundings look. A candidate counts
as covered to the degree that a picked one is like it. Each pick is the one that adds most cover.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from macs_core.types import Array, Mask
from macs_serving.scoring.quadrants import CHANNELS, DESCRIPTORS, EXTREMES
from macs_serving.scoring.score_grid import GRAIN

_DESCRIPTORS = [CHANNELS.index(name) for name in DESCRIPTORS]
_EXTREMES = [CHANNELS.index(name) for name in EXTREMES]
_SCORE = CHANNELS.index("score")

SURROUNDINGS = 2.0
"""How much they count beside the patch itself. One patch of ordinary tissue can look like almost
anything, so it is its surroundings that tell another kind of tissue apart."""
BANDWIDTH = 1.5
"""Likeness is exp(−d² / (this × the median d²)). These two were chosen on `val`."""
LIKENESS = 0.02
"""The share of the candidates, nearest first, that count as being like a rejected patch."""
LIKE_AN_ARTEFACT = 4
"""This many candidates, an artefact and its nearest, no longer ask to be covered."""


@dataclass(frozen=True)
class Looks:
    """Each has a row for each patch, and the score grid's `CHANNELS` as columns."""

    own: Array
    around: Array
    """The median over its surroundings."""
    spread: Array
    """How far its surroundings stray from that."""

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.own[rows], self.around[rows], self.spread[rows])

    @property
    def scores(self) -> Array:
        return self.own[:, _SCORE]


def _points(looks: Looks, reference: Looks) -> Array:
    """Scaled by the `reference`, so that no channel counts for more because of its unit."""

    def parts(some: Looks) -> tuple[Array, Array]:
        # A difference between regions counts as far as it exceeds the differences within one.
        around = some.around / reference.spread.mean(0).clip(1e-6)
        return some.own[:, _DESCRIPTORS], around[:, [_SCORE, *GRAIN, *_DESCRIPTORS]]

    own, around = (
        (ours - usual.mean(0)) / (np.sqrt(usual.var(0).sum()) or 1.0)
        for ours, usual in zip(parts(looks), parts(reference), strict=True)
    )
    return np.hstack([own, SURROUNDINGS * around])


def like_rejected(candidates: Looks, rejected: Looks) -> Mask:
    """Whether each candidate is among those most like a patch that an annotator rejected."""
    columns, usual = _EXTREMES + _DESCRIPTORS, candidates.own.std(0).clip(1e-6)
    usual[_DESCRIPTORS] = usual[_DESCRIPTORS].max()
    distances = _squared_distances(*((x.own / usual)[:, columns] for x in (candidates, rejected)))
    return np.asarray((distances <= np.quantile(distances, LIKENESS, axis=0)).any(1))


class Cover:
    """Picks take turns. One goes to uncertain tissue, and counts a rare kind as much as a common
    one: it teaches what the model gets wrong. The next goes to ordinary tissue: it teaches how the
    annotator draws, and keeps the model from fitting the odd patches alone."""

    def __init__(self, candidates: Looks, stand_for: Array, earlier: Looks) -> None:
        """A candidate is a sample, which stands for so many of the volume's patches. Those of
        `earlier` rounds count as picked."""
        points = _points(candidates, candidates)
        self._distances = _squared_distances(points, points)
        scale = BANDWIDTH * np.median(self._distances[::8]) or 1.0
        self._likeness = np.exp(-self._distances / scale).astype(np.float32)
        to_earlier = _squared_distances(points, _points(earlier, candidates))
        self._cover = np.exp(-to_earlier.min(1, initial=np.inf) / scale).astype(np.float32)
        self._scores, self._picked = candidates.scores, 0
        uncertain = stand_for * self._scores**2 / (self._likeness @ stand_for)
        self._demands = np.array([uncertain, stand_for], np.float32)

    def best_first(self) -> Array:
        """All candidates, in order of preference for the next pick."""
        ordinary = self._picked % 2
        gains = np.maximum(self._likeness - self._cover, 0) @ self._demands[ordinary]
        return np.argsort(-gains * (1 if ordinary else self._scores), kind="stable")

    def pick(self, index: int) -> None:
        self._cover = np.maximum(self._cover, self._likeness[index])
        self._picked += 1

    def shun(self, index: int) -> None:
        """This candidate has turned out to hold an artefact."""
        self._demands[:, np.argsort(self._distances[index])[:LIKE_AN_ARTEFACT]] = 0


def _squared_distances(a: Array, b: Array) -> Array:
    distances: Array = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    return distances.clip(0)
