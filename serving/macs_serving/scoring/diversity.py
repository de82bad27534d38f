"""Orders candidates so that the first few stand for all the uncertain tissue, and no artefact."""

import numpy as np

from macs_core.types import Array, Mask
from macs_serving.scoring.quadrants import CHANNELS, EXTREMES, RANKING
from macs_serving.scoring.score_grid import uniform

_EXTREMES = slice(len(RANKING), len(RANKING) + len(EXTREMES))
_DESCRIPTOR = slice(_EXTREMES.stop, len(CHANNELS))

OUTLIER_SIGMAS = 3.5
"""Beyond this, a candidate counts as an artefact. `benchmarks/uncertainty.py` tests it."""
ORDINARY_SIGMAS = 1.0
"""A patch that is chosen for its score alone has to stay within this."""
LIKENESS = 0.02
"""The share of the candidates, nearest first, that count as being like a rejected patch."""
MAX_CLUSTERS = 256
ITERATIONS = 12


def _standardised_extremes(rows: Array, reference: Array) -> Array:
    """Robust z-scores, with positive meaning further out than usual."""
    values, usual = (
        np.column_stack([-r[:, 0], r[:, 1], -np.log(r[:, 2] + 0.5), np.log(r[:, 3] + 0.5)])
        for r in (rows[:, _EXTREMES], reference[:, _EXTREMES])
    )
    # Centre and spread come from the lower percentiles alone: artefacts fill the upper ones.
    inner, centre = np.percentile(usual, [7, 31], axis=0)
    sigma = np.maximum(centre - inner, (4.0, 4.0, 0.08, 0.08))
    scores: Array = (values - centre) / sigma - 0.5
    return scores


def suspect(rows: Array, rejected: Array) -> Mask:
    """Candidates that are far darker, brighter, smoother or rougher somewhere than the rest are
    (folds, dirt, cracks, blur), or that are like a patch which an annotator rejected."""
    flagged: Mask = _standardised_extremes(rows, rows).max(1) > OUTLIER_SIGMAS
    spread = rows[:, _DESCRIPTOR].std(0).max() or 1.0
    ours, theirs = (
        np.hstack([r[:, _DESCRIPTOR] / spread, _standardised_extremes(r, rows) / 2])
        for r in (rows, rejected)
    )
    for distances in _squared_distances(ours, theirs).T:
        flagged |= distances <= np.quantile(distances, LIKENESS)
    return flagged


def cluster_orders(
    rows: Array, weights: Array, serial: Array, earlier: Array, k: int, seed: int
) -> Array:
    """Weighted k-means. For each cluster, heaviest first, all candidates in order of preference.

    Clusters take turns to offer their most typical patch and their most uncertain one: the first
    kind teaches how the annotator draws, and the second what the model gets wrong.
    Patches of `earlier` rounds are centres that stay put, so new clusters go to what they miss.
    """
    points, fixed = rows[:, _DESCRIPTOR], earlier[-4 * MAX_CLUSTERS :, _DESCRIPTOR]
    taken = _squared_distances(points, fixed).min(1, initial=np.inf)
    nearest, seeds = taken, []
    for draw in range(min(k, len(points), MAX_CLUSTERS)):  # k-means++
        chances = weights * np.where(np.isfinite(nearest), nearest, 1.0) + 1e-30
        # The random number comes from the patch's position, so rounding in the scores cannot
        # change which patches are drawn.
        seeds.append(np.argmax(np.log(uniform(serial, (seed << 16) + draw + 1)) / chances))
        nearest = np.minimum(nearest, np.square(points - points[seeds[-1]]).sum(1))

    centres = points[seeds]
    for _ in range(ITERATIONS):
        distances = _squared_distances(points, centres)
        members = np.zeros_like(distances)
        members[np.arange(len(points)), distances.argmin(1)] = weights * (distances.min(1) <= taken)
        mass = members.sum(0)
        centres = np.where(
            mass[:, None] > 0, members.T @ points / mass[:, None].clip(1e-30), centres
        )
    # Rounded, so that a pair's two equal distances to their mean are not told apart by noise.
    distances = _squared_distances(points, centres) / (points.var(0).sum() or 1.0)
    orders = np.argsort(distances.T.round(3), axis=1, kind="stable")
    orders = orders[np.argsort(-mass, kind="stable")]
    # Seeking out high scores would also seek out the faint artefacts that `suspect` lets through.
    wanted = weights * (_standardised_extremes(rows, rows).max(1) < ORDINARY_SIGMAS)
    for near in orders[1::2, : len(points) // len(orders)]:
        near[:] = near[np.argsort(-wanted[near], kind="stable")]
    return orders


def _squared_distances(a: Array, b: Array) -> Array:
    distances: Array = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    return distances.clip(0)
