"""The tools of `annotate`: each takes a patch's segments and a stroke, and gives new segments."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

import bioimage_cpp as bic
import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field
from scipy import ndimage

from macs_core.errors import MacsError
from macs_core.labels.lines import DOUBT_PX, DOUBTFUL
from macs_core.types import GREY_MEAN, GREY_STD, MEMBRANE, NOT_JUDGED, Array, Bytes, Mask
from macs_serving.segmentation.drawing import distance_to_boundaries, label_of, nearest_cells

CLICK_PX = 2.0
"""A stroke that stays this close to its start is a click."""
REACH_PX = 10
"""A line that stops this far short of a boundary is drawn on to it."""
SNAP_PX = 3
"""A new boundary may leave its line by this much, to follow the membrane."""
LEAST_PIECE_PX = 12
"""A line that cuts off fewer pixels has merely overshot."""
EDGE_PX = 2
"""A membrane that runs just outside a patch reaches this far in. All but the first are in model
pixels."""

Coordinate = Annotated[float, Field(ge=-10_000, le=10_000)]
Tool = Literal["join", "split", "paint", "erase", "not_a_cell", "unsure"]


class Stroke(BaseModel):
    tool: Tool
    points: list[tuple[Coordinate, Coordinate]] = Field(min_length=1, max_length=5000)
    """x and y, from the patch's top-left corner. The first pixel's middle is (0.5, 0.5)."""
    radius: float = Field(default=2.5, ge=0.5, le=128)

    @property
    def is_click(self) -> bool:
        return all(math.dist(self.points[0], point) <= CLICK_PX for point in self.points)


class Mark(IntEnum):
    NONE = 0
    MEMBRANE = 1
    ERASED = 2
    NOT_A_CELL = 3
    UNSURE = 4


class NoEffect(MacsError):
    """A stroke has changed nothing. The message tells the annotator how the tool works."""


@dataclass(frozen=True)
class Ground:
    """What a patch is edited over."""

    grey: Bytes
    """Normalised, so that membranes are dark."""
    membranes: Bytes
    """255 × the model's probability."""
    resampling: float

    @cached_property
    def ridges(self) -> Array:
        """From 0 to 1, and high on a membrane even if the model has missed it."""
        smooth = ndimage.gaussian_filter(self.grey.astype(np.float32), 1.2 * self.resampling)
        darkness = ((GREY_MEAN + GREY_STD - smooth) / (3 * GREY_STD)).clip(0, 1)
        return np.asarray((darkness + self.membranes / 255) / 2, np.float32)


class Sheet(NamedTuple):
    """The state of a patch. No tool changes one in place."""

    segments: Array
    marks: Bytes
    """A `Mark` for each pixel."""

    @classmethod
    def of_segments(cls, segments: Array) -> Self:
        """What is joined only outside the patch becomes two, as it looks to the annotator."""
        pieces = bic.segmentation.label(segments.astype(np.int32) + 1, connectivity=1)
        return cls(pieces.astype(np.int32), np.zeros(segments.shape, np.uint8))

    @classmethod
    def of_label(cls, label: Bytes) -> Self:
        marks = np.select(
            [label == MEMBRANE, label == 0], [Mark.MEMBRANE, Mark.ERASED], Mark.UNSURE
        )
        return cls(cls.of_segments(nearest_cells(label)).segments, marks.astype(np.uint8))

    def after(self, stroke: Stroke, ground: Ground) -> "Sheet":
        result = TOOLS[stroke.tool](self, stroke, ground)
        if all(map(np.array_equal, result, self)):
            raise NoEffect(HINTS.get(stroke.tool, "That changed nothing. Draw inside the frame."))
        return result

    def label(self, ground: Ground) -> Bytes:
        """255 membrane, 0 not, 128 not judged. What is not a cell is learnt as membrane."""
        label, scale = (
            label_of(self.segments, ground.membranes, ground.resampling),
            ground.resampling,
        )
        y, x = (np.minimum(np.arange(n), np.arange(n)[::-1]) / scale for n in label.shape)
        from_edge = np.minimum.outer(y, x)
        doubtful = (from_edge < DOUBT_PX) & (ground.membranes > 255 * DOUBTFUL)
        label[(label == 0) & (doubtful | (from_edge < EDGE_PX))] = NOT_JUDGED
        if (erased := self.marks == Mark.ERASED).any():
            label[erased & (distance_to_boundaries(self.segments) > 1)] = 0
        label[np.isin(self.marks, (Mark.MEMBRANE, Mark.NOT_A_CELL))] = MEMBRANE
        label[self.marks == Mark.UNSURE] = NOT_JUDGED
        return label


def _join(sheet: Sheet, stroke: Stroke, ground: Ground) -> Sheet:
    """The joined segment keeps the number, and so the colour, of the one where the drag began."""
    crossed = _drawn(stroke.points, 0, sheet) & (sheet.marks != Mark.NOT_A_CELL)
    ids = sheet.segments[crossed]
    if not ids.size:
        return sheet
    from_start = np.hypot(*(np.argwhere(crossed) - stroke.points[0][::-1]).T)
    segments = np.where(np.isin(sheet.segments, ids), ids[from_start.argmin()], sheet.segments)
    marks = sheet.marks
    if (painted := marks == Mark.MEMBRANE).any():
        before, after = (distance_to_boundaries(s) for s in (sheet.segments, segments))
        freed = (before < after) & (before <= DOUBT_PX * ground.resampling)
        marks = np.where(painted & freed, np.uint8(Mark.NONE), marks)
    return Sheet(segments, marks)


def _split(sheet: Sheet, stroke: Stroke, ground: Ground) -> Sheet:
    if stroke.is_click:
        return sheet
    line = _drawn(stroke.points, 0, sheet)
    from_line = _distance_to(line)
    for end, inwards in (stroke.points[0], stroke.points), (stroke.points[-1], stroke.points[::-1]):
        line |= _drawn(_bridge(sheet, end, inwards, REACH_PX * ground.resampling), 0, sheet)
    # Where the image shows no membrane, the slope keeps the boundary on the line.
    height = ground.ridges - 0.02 * from_line / ground.resampling
    segments = _parted(sheet.segments, line, line, height, SNAP_PX * ground.resampling, ground)
    if np.array_equal(segments, sheet.segments):
        return sheet
    beside = (from_line <= DOUBT_PX * ground.resampling) & (sheet.marks == Mark.ERASED)
    return Sheet(segments, np.where(beside, np.uint8(Mark.NONE), sheet.marks))


def _bridge(
    sheet: Sheet, end: tuple[float, float], path: list[tuple[float, float]], reach_px: float
) -> list[tuple[float, float]]:
    """A short line from a stroke's `end` to the nearest boundary ahead of it, if there is one.

    `path` is the stroke from that end. If it has just crossed a boundary, it needs no bridge.
    """
    recent = next((p for p in path if math.dist(p, end) >= reach_px / 2), path[-1])
    ahead = np.subtract(end, recent) / (math.dist(end, recent) or 1)
    ids = np.pad(sheet.segments, 1, constant_values=-1)
    here, behind = (
        ids[tuple(np.floor(np.add(point[::-1], 1)).astype(int).clip(0, np.subtract(ids.shape, 1)))]
        for point in (end, end - ahead * reach_px / 2)
    )
    steps = np.argwhere(ids != here)[:, ::-1] - 0.5 - end
    lengths = np.hypot(*steps.T)
    near = (lengths <= reach_px) & (steps @ ahead >= 0.5 * lengths)
    if here != behind or not near.any():
        return [end]
    x, y = end + steps[near][lengths[near].argmin()]
    return [end, (x, y)]


def _wall(mark: Mark) -> Callable[[Sheet, Stroke, Ground], Sheet]:
    """A brush that parts a segment as soon as its paint runs from one side to another."""

    def paint(sheet: Sheet, stroke: Stroke, ground: Ground) -> Sheet:
        brush = _drawn(stroke.points, stroke.radius, sheet)
        marks = np.where(brush, np.uint8(mark), sheet.marks)
        wall, slack = np.isin(marks, (Mark.MEMBRANE, Mark.NOT_A_CELL)), 2 * ground.resampling
        from_wall = _distance_to(wall)
        # A boundary lies in the middle of its membrane, so to reach that membrane is enough.
        cut = wall | ((from_wall <= slack) & (distance_to_boundaries(sheet.segments) <= slack))
        height = _distance_to(~wall) - from_wall
        return Sheet(_parted(sheet.segments, cut, brush, height, 0, ground), marks)

    return paint


def _erase(sheet: Sheet, stroke: Stroke, ground: Ground) -> Sheet:
    """Opens any boundary that it crosses. Over "not a cell" or "unsure", it only takes that off."""
    brush = _drawn(stroke.points, stroke.radius, sheet)
    cleared = brush & np.isin(sheet.marks, (Mark.NOT_A_CELL, Mark.UNSURE))
    erased, segments = brush & ~cleared, sheet.segments
    marks = np.select([cleared, erased], [Mark.NONE, Mark.ERASED], sheet.marks).astype(np.uint8)
    gaps = np.concatenate(
        [
            np.sort([ids[1:], ids[:-1]], axis=0)[:, (ids[1:] != ids[:-1]) & e[1:] & e[:-1]]
            for ids, e in ((segments, erased), (segments.T, erased.T))
        ],
        axis=1,
    )
    pairs, lengths = np.unique(gaps, axis=1, return_counts=True)
    numbers = np.arange(segments.max() + 1, dtype=segments.dtype)
    for a, b in pairs[:, lengths >= 3 * ground.resampling].T:
        numbers[numbers == numbers[b]] = numbers[a]
    return Sheet(numbers[segments], marks)


def _marker(mark: Mark) -> Callable[[Sheet, Stroke, Ground], Sheet]:
    """A click marks a whole segment, or takes the mark off it. A drag paints the mark."""

    def tool(sheet: Sheet, stroke: Stroke, ground: Ground) -> Sheet:
        if stroke.is_click:
            clicked = _drawn(stroke.points[:1], 0, sheet)
            area = np.isin(sheet.segments, sheet.segments[clicked])
            if (sheet.marks[clicked] == mark).any():
                return sheet._replace(marks=sheet.marks * ~(area & (sheet.marks == mark)))
        elif mark == Mark.NOT_A_CELL:
            return _wall(mark)(sheet, stroke, ground)
        else:
            area = _drawn(stroke.points, stroke.radius, sheet)
        return sheet._replace(marks=np.where(area, np.uint8(mark), sheet.marks))

    return tool


TOOLS: dict[Tool, Callable[[Sheet, Stroke, Ground], Sheet]] = {
    "join": _join,
    "split": _split,
    "paint": _wall(Mark.MEMBRANE),
    "erase": _erase,
    "not_a_cell": _marker(Mark.NOT_A_CELL),
    "unsure": _marker(Mark.UNSURE),
}
HINTS: dict[Tool, str] = {
    "join": "To join segments, drag from one into the other.",
    "split": "To split a segment, draw right across it, or draw a closed loop.",
}


def _parted(
    segments: Array, cut: Mask, touched: Mask, height: Array, slack_px: float, ground: Ground
) -> Array:
    """Each `touched` segment that the `cut` leaves in pieces becomes several. The pieces draw back
    by `slack_px`, and then grow until they meet on the ridges of `height`."""
    pieces = bic.segmentation.label(np.where(cut, 0, segments), connectivity=1).astype(np.int32)
    result, clear = segments.copy(), _distance_to(cut) > slack_px
    for segment in np.unique(segments[touched]):
        region = segments == segment
        sizes = np.bincount(pieces[region & ~cut], minlength=1)
        kept = np.flatnonzero(sizes >= LEAST_PIECE_PX * ground.resampling**2)
        if len(kept) < 2:
            continue
        seeds = np.zeros(segments.shape, np.uint32)
        for number, piece in enumerate(kept[np.argsort(-sizes[kept], kind="stable")], 1):
            whole = pieces == piece
            seeds[whole & clear if (whole & clear).any() else whole] = number
        grown = bic.segmentation.watershed(height.astype(np.float32), seeds, mask=region)
        # The largest piece keeps the segment's number.
        result[grown > 1] = result.max() + grown[grown > 1] - 1
    return result


def _drawn(points: list[tuple[float, float]], radius_px: float, sheet: Sheet) -> Mask:
    margin, (height, width) = math.ceil(radius_px) + 1, sheet.segments.shape
    image = Image.new("1", (width + 2 * margin, height + 2 * margin))
    pixels = [(math.floor(x) + margin, math.floor(y) + margin) for x, y in points]
    ImageDraw.Draw(image).line([pixels[0], *pixels], fill=1)
    line = np.array(image)
    wide = _distance_to(line) <= radius_px if radius_px else line
    return np.ascontiguousarray(wide[margin:-margin, margin:-margin])


def _distance_to(area: Mask) -> Array:
    return np.asarray(bic.distance.distance_transform(~area).clip(max=1e4), np.float32)
