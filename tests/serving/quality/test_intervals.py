import numpy as np
import pytest

from macs_serving.quality import intervals
from macs_serving.quality.advice import verdict
from macs_serving.quality.errors import Errors


def errors(vi, against_proposals=None, area=1000.0):
    """Patches whose only errors are merges."""

    def table(merges):
        sizes = area + 0 * merges
        return np.column_stack([sizes, 0 * sizes, merges * sizes, 0.4 * sizes, sizes])

    return Errors(table(vi), table(vi if against_proposals is None else against_proposals), [])


@pytest.mark.parametrize("count", [4, 16, 64])
def test_an_interval_holds_the_truth_about_nine_times_in_ten(count):
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        sample = errors(rng.exponential(0.3, count), area=rng.uniform(500, 1500, count))
        _, low, high = intervals.level(sample, "vi_segments")
        held.append(low <= 0.3 <= high)
    assert 0.82 < np.mean(held) < 0.97


def test_a_change_is_surer_than_either_level():
    before = np.random.default_rng(0).exponential(0.5, 16) + 0.1
    value, low, high = intervals.change(errors(before), errors(before - 0.1), "vi_segments")
    level = intervals.level(errors(before), "vi_segments")
    assert value == pytest.approx(-0.1) and high < 0
    assert high - low < (level.high - level.low) / 3


def test_labels_that_began_as_a_proposal_do_not_condemn_its_successor():
    """The annotator left a fifth of the old model's mistakes in, and the new one mends them."""
    true_before, true_after, apart = (np.full(200, vi) for vi in (0.30, 0.28, 0.4))
    before, after = 0.8 * true_before, 0.8 * true_after + 0.2 * apart
    assert verdict([errors(before), errors(after)]) == "harmed"
    allowed_for = errors(before, 0 * apart), errors(after, apart)
    assert verdict(allowed_for) == "unclear"
    assert intervals.change(*allowed_for, "vi_segments").low < -0.02


@pytest.mark.parametrize(
    ("levels", "count", "expected"),
    [
        ((0.5, 0.3), 16, "helped"),
        ((0.3, 0.5), 16, "harmed"),
        ((0.5, 0.49), 16, "unclear"),
        ((0.5, 0.45), 1, "unclear"),
        ((0.5, 0.5, 0.5), 2, "unclear"),
        ((0.5, 0.5, 0.5), 32, "levelled"),
        ((0.8, 0.5, 0.5), 32, "unclear"),
        ((0.3, 0.7), 1, "unclear"),
    ],
)
def test_advice_needs_evidence(levels, count, expected):
    noise = np.random.default_rng(0).normal(0, 0.05, (len(levels), count))
    assert verdict([errors(vi + n) for vi, n in zip(levels, noise, strict=True)]) == expected
