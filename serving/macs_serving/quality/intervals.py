"""From errors on a few patches to figures for the whole volume, each with its interval.

A label that began as a model's proposal keeps the mistakes that its annotator overlooked. It is a
mixture: a share r of the proposal, and the rest truth. So for any model,

    error against the labels = (1 − r) × true error + r × error against the proposals

Both of those can be measured, and r cannot. So an interval covers every r up to `OVERLOOKED`.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from macs_core.types import Array
from macs_serving.quality.errors import COLUMNS, Errors

CONFIDENCE = 0.9
OVERLOOKED = 0.2
"""The largest share of a proposal's mistakes that an annotator is assumed to leave in."""
METRICS = {
    "vi_segments": ({"splits": 1, "merges": 1}, "cell_px"),
    "vi_splits": ({"splits": 1}, "cell_px"),
    "vi_merges": ({"merges": 1}, "cell_px"),
    "dice": ({"hits": 2}, "marked"),
}
"""Each is a ratio of sums over the patches: the columns above the line, and the one below it."""
UNSEEN = {"cell_px": 0.15, "marked": 0.02}
"""Large errors are rare, so a few patches may all agree by chance. Every spread therefore counts
one more patch, which is this far from the mean: a usual distance for VI, and for Dice."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


def level(errors: Errors, metric: str) -> Estimate:
    value, low, high = _estimate([(1, errors)], metric, CONFIDENCE)
    if metric == "dice":
        return Estimate(value, max(low, 0.0), min(high, 1.0))
    # A few patches more often miss the rare large errors than overdo them.
    high += (high - value) / len(errors.against_labels) ** 0.5
    return Estimate(value, max(low, 0.0), round(high, 4))


def change(before: Errors, after: Errors, metric: str, confidence: float = CONFIDENCE) -> Estimate:
    """After less before. Both saw the same patches, so this is surer than either level."""
    return _estimate([(1, after), (-1, before)], metric, confidence)


def _estimate(terms: list[tuple[int, Errors]], metric: str, confidence: float) -> Estimate:
    """Student's t interval for a signed sum of ratios."""
    count, found = len(terms[0][1].against_labels), []
    for share in 0, OVERLOOKED:
        value, deviations = 0.0, np.zeros(count)
        for sign, errors in terms:
            table = (errors.against_labels - share * errors.against_proposals) / (1 - share)
            ratio, own = _ratio(table, metric)
            value, deviations = value + sign * ratio, deviations + sign * own
        variance = (deviations @ deviations + UNSEEN[METRICS[metric][1]] ** 2) / count
        reach = special.stdtrit(count, (1 + confidence) / 2) * np.sqrt(variance / count)
        found.append((value, value - reach, value + reach))
    values, lows, highs = np.round(found, 4).T.tolist()
    return Estimate(values[0], min(lows), max(highs))


def _ratio(table: Array, metric: str) -> tuple[float, Array]:
    """And each patch's pull on it, scaled as if the ratio were a plain mean over patches."""
    above, below = METRICS[metric]
    top = table @ np.array([above.get(name, 0) for name in COLUMNS])
    bottom = table[:, COLUMNS.index(below)]
    ratio = top.sum() / max(bottom.sum(), 1)
    return float(ratio), (top - ratio * bottom) / max(bottom.mean(), 1)
