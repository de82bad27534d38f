from collections import Counter
from math import log

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import adapted_rand_error, variation_of_information

from macs_core.labels.overlap import confusion
from macs_serving.segmentation.metrics import (
    Contingency,
    away_from_boundaries,
    mask_vi,
    measure,
    measure_3d,
    threshold_vi,
)
from macs_training.adaptation.weighing import leep


def slow_vi(a, b):
    n, joint, left, right = len(a), Counter(zip(a, b, strict=True)), Counter(a), Counter(b)
    return -sum(c / n * (log(c / left[i]) + log(c / right[j])) for (i, j), c in joint.items())


@given(st.integers(0, 999))
def test_overlaps_and_mask_vi_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    predicted, label = rng.random((20, 30)) < 0.4, rng.choice([0, 128, 255], (20, 30)).astype("u1")
    p, t = predicted[label != 128], label[label != 128] == 255
    result = measure([(predicted * np.uint8(255), label)])
    assert result["dice"] == pytest.approx(2 * (p & t).sum() / (p.sum() + t.sum()))
    assert result["iou"] == pytest.approx((p & t).sum() / (p | t).sum())
    assert (result["precision"], result["recall"]) == pytest.approx((t[p].mean(), p[t].mean()))
    assert (
        result["vi_mask"]
        == mask_vi(confusion(predicted, label, label != 128))
        == pytest.approx(slow_vi(p, t))
    )


@given(st.integers(0, 999))
def test_splits_merges_and_rand_error_match_scikit_image(seed):
    truth, found = np.random.default_rng(seed).integers(0, 6, (2, 3, 9, 9))
    table = Contingency.of(truth, found * 10**12)
    assert table.vi() == pytest.approx(variation_of_information(truth[truth > 0], found[truth > 0]))
    assert table.rand_error() == pytest.approx(adapted_rand_error(truth, found)[0])


def test_3d_measures_leave_out_two_pixels_around_each_boundary():
    ids = np.repeat([[[4] * 6 + [9] * 6]], 5, axis=1)
    assert away_from_boundaries(ids)[0, 2].tolist() == [4] * 4 + [0] * 4 + [9] * 4
    assert measure_3d(np.repeat([[[1] * 8 + [2] * 4]], 5, axis=1), ids)["vi_3d"] == 0


def test_threshold_vi_sees_merges_and_splits_but_not_width():
    label = np.zeros((10, 21), "u1")
    label[:, 10] = 255
    thick, gap = label > 0, label > 0
    thick[:, 8:13], gap[0] = True, False
    assert threshold_vi(thick, label) == 0
    assert threshold_vi(gap, label) == threshold_vi(np.ones_like(gap), label) == pytest.approx(1)
    split = label > 0
    split[4:6] = True
    assert threshold_vi(split, label) == pytest.approx(1)


def test_leep_matches_its_definition():
    rng = np.random.default_rng(0)
    p = rng.random(200)
    y = rng.random(200) < p
    theta = {0: 1 - p, 1: p}
    given_class = {(k, c): theta[c][y == k].sum() / theta[c].sum() for k in (0, 1) for c in (0, 1)}
    terms = [log(sum(given_class[int(y[i]), c] * theta[c][i] for c in (0, 1))) for i in range(200)]
    assert leep(p, y) == pytest.approx(np.mean(terms))
