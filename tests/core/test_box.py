import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from macs_core.box import Box
from macs_deploy import MacsError


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


boxes = st.builds(Box.at, triples(0, 12), triples(1, 12))


def painted(*some):
    canvas = np.zeros((24, 32, 32), int)
    for box in some:
        canvas[box.slices] += 1
    return canvas


@given(boxes, triples(2, 9))
def test_split_covers_each_pixel_once(box, shape):
    np.testing.assert_array_equal(painted(*box.split(shape)), painted(box))


@given(boxes, boxes)
def test_intersection_is_what_both_cover(a, b):
    assert (a & b).size == (painted(a, b) == 2).sum()


@given(boxes, st.integers(1, 8))
def test_snap_grows_by_less_than_a_step(box, step):
    snapped = box.snap(step)
    assert snapped & box == box == box & box.grow(step - 1)
    assert snapped & box.grow(step - 1) == snapped
    assert snapped.y.start % step == snapped.x.stop % step == 0


def test_parse_fills_in_the_edges():
    assert Box.parse("1:3, :, 10:", (5, 20, 30)) == Box.at((1, 0, 10), (2, 20, 20))


@pytest.mark.parametrize("text", ["1:3", "0:9,:,:", "3:3,:,:", "-1:2,:,:", "a:b,:,:"])
def test_parse_refuses(text):
    with pytest.raises(MacsError, match="--roi"):
        Box.parse(text, (5, 20, 30))
