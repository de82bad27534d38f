"""Fragments, their graph and their joining, on arrays."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from helpers import predict
from macs_serving.segmentation.agglomeration import (
    features,
    fitted_weights,
    segment_image,
    stack_graph,
)
from macs_serving.segmentation.fragments import _nearby_maximum, bridged
from macs_serving.segmentation.graph import Runs
from macs_serving.segmentation.metrics import segment_errors, threshold_vi


@pytest.fixture(scope="module")
def membranes(tissue):
    return ndimage.gaussian_filter(255.0 * (tissue[1] == 0), (0, 1, 1)).astype("u1")


@pytest.mark.parametrize("method", ["2d", "thick", "cubic"])
def test_the_graph_equals_a_count_pixel_by_pixel(method, membranes):
    p = membranes[:3, :60, :90]
    fragments, graph = stack_graph(p, method)
    expected = defaultdict(lambda: np.zeros(5))
    for here in np.ndindex(p.shape):
        for axis in range(method == "2d", 3):
            there = tuple(np.add(here, np.eye(3, dtype=int)[axis]))
            if there[axis] == p.shape[axis] or fragments[here] == fragments[there]:
                continue
            pair, values = (
                tuple(sorted([fragments[here], fragments[there]])),
                np.array([p[here], p[there]]) / 255,
            )
            if axis or method == "cubic":
                expected[pair][:3] += values.mean() ** np.arange(3)
            elif here[1] % 2 == here[2] % 2 == 0:
                expected[pair][3:] += 4, 4 * (1 - values.max())
    assert list(map(tuple, graph.edges)) == sorted(expected) != []
    np.testing.assert_allclose(
        graph.contacts, [expected[pair] for pair in sorted(expected)], atol=1e-2
    )
    np.testing.assert_allclose(graph.bodies[:, 0], np.bincount(fragments.ravel()))
    np.testing.assert_allclose(
        graph.bodies[:, 1], np.bincount(fragments.ravel(), p.ravel() / 255), rtol=1e-4
    )
    assert set(fitted_weights(method)) <= {name for name, _ in features(graph)}


@given(st.lists(st.integers(1, 6), min_size=2, max_size=3), st.integers(0, 99))
def test_the_nearby_maximum_is_scipys(shape, seed):
    values = np.random.default_rng(seed).random(shape)
    np.testing.assert_array_equal(_nearby_maximum(values), ndimage.maximum_filter(values, 3))


@given(st.integers(0, 99))
def test_runs_give_sizes_and_bounding_boxes(seed):
    numbers = np.random.default_rng(seed).integers(1, 9, (3, 5, 4)).repeat(2, 2)
    size, start, stop = Runs(numbers).extents(9)
    for number, box in enumerate(ndimage.find_objects(numbers), 1):
        assert size[number] == (numbers == number).sum()
        assert box is None or box == tuple(map(slice, start[number], stop[number]))


def test_short_gaps_are_bridged_and_long_ones_stay():
    values = np.array([1, 0, 0, 2, *[0] * 8, 3, 0])[:, None, None]
    filled, void = bridged(values, values == 0)
    assert filled.ravel().tolist() == [1, 1, 1, 2, 2, 2, 2, 0, 0, 3, 3, 3, 3, 3]
    np.testing.assert_array_equal(void, filled == 0)


def test_gaps_in_membranes_merge_cells_under_a_threshold_but_not_in_segments(tissue, membranes):
    label, broken = (tissue[1][0] == 0) * np.uint8(255), membranes[0].copy()
    broken[::40] = broken[1::40] = 0
    assert threshold_vi(broken > 127, label) > 2
    assert sum(segment_errors(broken, label)) < 0.15


def test_a_higher_threshold_joins_more(stack):
    p = predict(stack)[0]
    counts = [len(np.unique(segment_image(p, threshold))) for threshold in (0.05, 0.5, 0.99)]
    assert counts[0] > counts[1] > counts[2] and segment_image(p).max() == counts[1]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (40, 3), (50, 50)])
def test_no_membrane_is_one_cell_and_all_membrane_none(shape):
    assert (segment_image(np.zeros(shape, "u1")) == 1).all()
    assert not segment_image(np.full(shape, 255, "u1")).any()
