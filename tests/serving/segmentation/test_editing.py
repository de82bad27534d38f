import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from macs_serving.segmentation.editing import TOOLS, Ground, Mark, NoEffect, Sheet, Stroke
from macs_serving.segmentation.patches import matched

SIDE = 96
BLANK = Ground(np.full((SIDE, SIDE), 150, "u1"), np.zeros((SIDE, SIDE), "u1"), 1)


def columns(count=3):
    """Upright strips of equal width."""
    return Sheet.of_segments(np.tile(np.arange(SIDE) * count // SIDE, (SIDE, 1)))


def after(sheet, tool, *points, radius=2.5, ground=BLANK):
    return sheet.after(Stroke(tool=tool, points=points, radius=radius), ground)


def cells(sheet, ground=BLANK):
    """As the label shows them."""
    return ndimage.label(sheet.label(ground) == 0)[1]


def test_a_drag_joins_what_it_crosses_and_keeps_its_first_colour():
    start = columns()
    joined = after(start, "join", (80, 20), (50, 30))
    assert (joined.segments[:, 32:] == start.segments[0, -1]).all()
    assert (cells(start), cells(joined), cells(after(start, "join", (5, 5), (90, 5)))) == (3, 2, 1)


@pytest.mark.parametrize(
    "line",
    [
        [(32, 48), (64, 48)],
        [(38, 48), (58, 48)],
        [(26, 48), (70, 48)],
        [(60, 48), (48, 48), (36, 48)],
    ],
    ids=["exact", "short", "overshot", "backwards"],
)
def test_a_line_splits_one_segment_though_it_is_a_little_short_or_long(line):
    ids = after(columns(), "split", *line).segments
    assert len(np.unique(ids)) == 4 and ids[44, 48] != ids[52, 48]


def test_a_split_follows_a_membrane_that_its_line_has_just_missed():
    grey = BLANK.grey.copy()
    grey[48:52] = 40
    ids = after(
        columns(1), "split", (0, 47), (96, 47), ground=Ground(grey, BLANK.membranes, 1)
    ).segments
    assert np.flatnonzero(np.diff(ids[:, 40])) == pytest.approx([49], abs=1)


def test_a_loop_cuts_out_an_island():
    loop = [(48 + 12 * np.cos(a), 48 + 12 * np.sin(a)) for a in np.linspace(0, 6.5, 30)]
    assert cells(after(columns(1), "split", *loop)) == 2


@pytest.mark.parametrize(
    ("tool", "points", "hint"),
    [
        ("join", [(5, 5), (20, 20)], "from one into the other"),
        ("split", [(46, 30), (48, 60)], "right across"),
        ("paint", [(-50, -50)], "inside the frame"),
        ("unsure", [(200, 5)], "inside the frame"),
    ],
)
def test_a_stroke_that_does_nothing_says_how_the_tool_works(tool, points, hint):
    with pytest.raises(NoEffect, match=hint):
        after(columns(), tool, *points)


def test_paint_splits_once_it_is_closed_and_a_join_takes_it_away_again():
    half = after(columns(), "paint", (33, 48), (48, 48))
    whole = after(half, "paint", (48, 48), (61, 48))
    assert [len(np.unique(s.segments)) for s in (half, whole)] == [3, 4]
    assert half.label(BLANK)[48, 44] == 255 and cells(whole) == 4
    assert cells(after(whole, "join", (48, 30), (48, 70))) == 3


def test_erasing_across_a_boundary_joins_and_beside_it_only_trims():
    assert cells(after(columns(), "erase", (25, 40), (40, 40))) == 2
    trimmed = after(columns(), "erase", (29, 20), (29, 60), radius=1.5)
    assert cells(trimmed) == 3
    assert (columns().label(BLANK)[40, 30], trimmed.label(BLANK)[40, 30]) == (255, 0)


@pytest.mark.parametrize(("tool", "learnt"), [("not_a_cell", 255), ("unsure", 128)])
def test_a_click_marks_a_segment_and_another_takes_that_back(tool, learnt):
    marked = after(columns(), tool, (48, 48))
    assert (marked.label(BLANK)[:, 32:64] == learnt).all() and cells(marked) == 2
    assert not after(marked, tool, (50, 9)).marks.any()
    rubbed = after(marked, "erase", (48, 20), (48, 40))
    assert rubbed.marks[30, 48] == Mark.NONE


def test_a_membrane_just_outside_the_patch_is_not_learnt_as_cytoplasm():
    membranes = BLANK.membranes.copy()
    membranes[:4], membranes[40:50, 40:50] = 200, 200
    label = columns(1).label(Ground(BLANK.grey, membranes, 1))
    assert (label[:4] == 128).all() and (label[-2:] == 128).all() and not label[8:-8, 8:-8].any()


def test_a_label_from_another_tool_opens_as_it_was(tissue):
    label = (tissue[1][0, :SIDE, :SIDE] == 0) * np.uint8(255)
    label[:20, :30] = 128
    assert (Sheet.of_label(label).label(BLANK) == label).mean() > 0.995


coordinates = st.floats(-20, SIDE + 20)
strokes = st.builds(
    Stroke,
    tool=st.sampled_from(list(TOOLS)),
    points=st.lists(st.tuples(coordinates, coordinates), min_size=1, max_size=5),
    radius=st.floats(0.5, 30),
)


@given(st.lists(strokes, max_size=8), st.sampled_from([0.5, 1, 2]))
def test_any_strokes_leave_a_sound_label_and_change_nothing_in_place(sequence, resampling):
    sheet, ground = columns(), Ground(BLANK.grey, BLANK.membranes, resampling)
    for stroke in sequence:
        copy = [layer.copy() for layer in sheet]
        changed = TOOLS[stroke.tool](sheet, stroke, ground)
        np.testing.assert_equal(list(sheet), copy)
        sheet = changed
    assert sheet.segments.min() > 0 and sheet.marks.dtype == np.uint8
    # What the annotator sees in two colours is never learnt as one cell.
    regions, count = ndimage.label(sheet.label(ground) == 0)
    assert all(len(np.unique(sheet.segments[regions == n + 1])) == 1 for n in range(count))


def test_matched_segments_take_the_number_of_what_they_overlap_most():
    reference, ours = np.array([[1, 1, 1, 2, 2, 2]]), np.array([[9, 9, 4, 7, 7, 7]])
    assert matched(ours, reference).tolist() == [[1, 1, 3, 2, 2, 2]]
