"""What is settled about a volume before a job: its grey levels, and what its tissue looks like.

Samples sit at places that follow from the volume's shape alone, so the file format, the blocks
and the region of a job cannot show in the result.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, pairwise, product
from typing import Any, NamedTuple, Self

import numpy as np

from macs_core.box import Box
from macs_core.errors import MacsError
from macs_core.grid import pad_to, repeat, resample
from macs_core.preprocessing.exposure import Exposure, usual_exposure
from macs_core.preprocessing.intensity import Levels, measure_levels, standardise
from macs_core.preprocessing.tissue import (
    LEAST_CORRELATION,
    RESIN_CORRELATION,
    SQUARE_PX,
    Bar,
    Squares,
    measure_squares,
)
from macs_core.progress import log
from macs_core.types import Array, Bytes, Mask
from macs_core.volumes import Volume

WINDOW_PX = 128
WINDOWS_PER_AXIS = 6
SECTIONS = 6
ENOUGH_WINDOWS = 16
KEPT_WINDOWS = 48
"""A section is sampled by 6 × 6 windows, and a volume by six sections. If fewer than 16 windows
hold tissue, the search goes on. At most 48 are kept."""
FAINTEST_TISSUE = 0.2
"""As a share of the amplitude of strong tissue. The emptiest cytoplasm of snemi3d has 0.3."""
LEAST_SQUARES = 4
"""With less tissue than this in its sample, a section takes the volume's grey levels."""
LONG_SEARCH_PX = 10**9
READ_BYTES = 32 << 20
BATCH_PX = 1 << 20
SHORT_ROW_PX = 8192
"""These three limit the memory and the number of reads. They do not change a result."""

Place = tuple[int, Box]
"""The index of one of the surveyed volumes, and a window in it."""


class Section(NamedTuple):
    """How one section is normalised, and how its tissue is told from resin."""

    levels: Levels
    bar: Bar
    resin_below: float
    exposure: Exposure | None
    """None if its sample holds no tissue."""


@dataclass(frozen=True)
class Survey:
    resampling: float
    """The number of volume pixels along one model pixel."""
    levels: Levels
    """Of the whole volume; they serve sections whose own sample holds too little tissue."""
    bar: Bar
    windows: list[Bytes] = field(repr=False, compare=False)
    """A few normalised pieces of tissue, for spot checks."""
    places: list[Place] = field(repr=False, compare=False)
    """Where they lie."""

    @property
    def bright_membranes(self) -> bool:
        return self.levels.std < 0

    @property
    def membranes(self) -> str:
        return "bright" if self.bright_membranes else "dark"

    def inverted(self) -> Self:
        levels = Levels(self.levels.mean, -self.levels.std)
        return replace(self, levels=levels, windows=[~grey for grey in self.windows])

    def section(self, pieces: Sequence["TissueSample"]) -> Section:
        joined = map(np.concatenate, zip(*pieces, strict=True)) if len(pieces) > 1 else pieces[0]
        pixels, grain, mean, amplitude = joined
        if len(pixels) < LEAST_SQUARES:
            # Nothing here looks like tissue, so less is needed to be sure of resin.
            doubtless = max(RESIN_CORRELATION, 0.6 * self.bar.correlation)
            return Section(self.levels, self.bar, doubtless, None)
        exposure = usual_exposure(grain, mean, amplitude)
        odd = exposure.differs(grain, mean)
        if np.count_nonzero(odd) > len(odd) / 10:  # Tiles, rather than organelles.
            pixels, amplitude = pixels[~odd], amplitude[~odd]
        own = measure_levels(pixels.ravel())
        strong = float(np.sort(amplitude)[len(amplitude) * 3 // 4])
        return Section(
            Levels(own.mean, -own.std if self.bright_membranes else own.std),
            self.bar._replace(amplitude=FAINTEST_TISSUE * strong),
            RESIN_CORRELATION,
            exposure,
        )


class TissueSample(NamedTuple):
    """Some of the pixels of each square of tissue in an image, and that square's statistics."""

    pixels: Array
    grain: Array
    mean: Array
    amplitude: Array

    @classmethod
    def each_of(cls, images: Array, squares: Squares, bar: Bar, part: Any = ...) -> list[Self]:
        """One for each of a stack of images. `part` is an index of the squares that count."""
        count, rows, columns = squares.cut.shape
        sparse = images[:, 2::4, 2::4].reshape(count, rows, SQUARE_PX // 4, columns, -1)
        tissue = (own := squares[part]).tissue(bar)
        arrays = sparse.swapaxes(2, 3)[part], own.grain, own.mean, own.amplitude
        found, ends = [each[tissue] for each in arrays], tissue.reshape(count, -1).sum(1).cumsum()
        return [cls(*(each[a:b] for each in found)) for a, b in pairwise([0, *ends.tolist()])]


def to_model_scale(image: Array, resampling: float) -> Array:
    """`image` at the model's pixel size, without NaN, and filled up to whole squares."""
    image = without_nan(image)
    if resampling != 1 and np.can_cast(image.dtype, np.float32):
        image = resample(image.astype(np.float32), resampling)
    elif resampling != 1:  # In float32, a large offset would round the contrast away.
        low = np.float64(image.min())
        image = resample((image - low).astype(np.float32), resampling) + low
    return pad_to(image, SQUARE_PX)


def without_nan(image: Array) -> Array:
    """NaN and infinity become the mean of their square, so that a wide area of them is padding."""
    if image.dtype.kind != "f" or np.isfinite(image).all():
        return image
    whole = pad_to(image, SQUARE_PX)
    squares = whole.reshape(len(whole) // SQUARE_PX, SQUARE_PX, -1, SQUARE_PX)
    known = np.isfinite(squares)
    means = squares.sum((1, 3), np.float64, where=known) / np.maximum(known.sum((1, 3)), 1)
    fill = repeat(means.astype(image.dtype), SQUARE_PX)[: len(image), : image.shape[1]]
    return np.where(np.isfinite(image), image, fill)


def survey(volumes: Sequence[Volume], resampling: float = 1.0) -> Survey:
    """As if membranes were dark. Several volumes count as one, as the images of a dataset do."""
    whole = _survey(_search(volumes, resampling), volumes, resampling)
    if whole is None:
        raise MacsError(
            f"{volumes[0].name} holds no tissue: it is blank, or noise without structure."
        )
    return whole


def quick_survey(volume: Volume, resampling: float) -> Survey | None:
    """From the first sample alone, which may miss sparse tissue."""
    return _survey(islice(_search([volume], resampling), 1), [volume], resampling)


def _survey(
    batches: Iterator[list[Place]], volumes: Sequence[Volume], resampling: float
) -> Survey | None:
    found: list[tuple[Place, Array, Squares]] = []
    waiting: deque[Place] = deque()

    def windows(batch: list[Place]) -> Iterator[Array]:
        for index, box in batch:
            image = to_model_scale(volumes[index].read(box)[0], resampling)
            if image.min() < image.max():
                for part in Box.of_image(image).split((1, WINDOW_PX, WINDOW_PX)):
                    y, x = (
                        axis[int(own.start * resampling) : int(own.stop * resampling)]
                        for axis, own in zip(box.axes[1:], part.axes[1:], strict=True)
                    )
                    waiting.append((index, Box(box.z, y, x)))
                    yield image[part.slices[1:]]

    for batch in batches:
        for stack in _stacked(windows(batch)):
            squares, places = measure_squares(stack), [waiting.popleft() for _ in stack]
            kept = np.flatnonzero(_is_structured(squares)).tolist()
            found += [(places[i], stack[i].copy(), squares[i]) for i in kept]
        if len(found) >= ENOUGH_WINDOWS:
            break
    if not found:
        return None

    # Each window is summed up by its middling square, and the strongest windows set the bar.
    middling = [[np.median(v[~s.cut]) for v in (s.near, s.amplitude)] for *_, s in found]
    correlation, amplitude = np.percentile(middling, 90, axis=0).tolist()
    bar = Bar(min(max(correlation / 2, LEAST_CORRELATION), 0.25), FAINTEST_TISSUE * amplitude)
    found = [entry for entry in found if entry[2].tissue(bar).mean() > 0.5] or found
    levels = measure_levels(np.concatenate([w[2::4, 2::4][_sparse(~s.cut)] for _, w, s in found]))
    found = [entry for entry in found if not entry[2].cut.any()] or found
    spots, images, _ = zip(*found[:: 1 + len(found) // KEPT_WINDOWS], strict=True)
    return Survey(resampling, levels, bar, list(map(standardise, images)), list(spots))


def _is_structured(squares: Squares) -> Mask:
    """Which of a stack of windows may be tissue. Only those set the bar for the rest."""
    usable = ~squares.cut
    near, far = ((values * usable).mean((1, 2)) for values in (squares.near, squares.far))
    structured = (near > 1.5 * LEAST_CORRELATION) | ((near > LEAST_CORRELATION) & (far > 0.03))
    kept: Mask = structured & (usable.mean((1, 2)) > 0.5)
    return kept


def _sparse(squares: Mask) -> Mask:
    return repeat(squares, SQUARE_PX // 4)


def survey_sections(volume: Volume, sections: range, whole: Survey) -> list[Section]:
    """Each from a sample of its own tissue. Sections that share chunks are read together."""
    samples: list[list[TissueSample]] = [[] for _ in sections]
    owners: deque[int] = deque()

    def images() -> Iterator[Array]:
        for windows in _read_together(volume, _windows(volume, sections, whole.resampling)):
            box = Box.around(windows)
            depth = max(1, READ_BYTES // (box.size // len(sections) * volume.dtype.itemsize))
            for part in box.split((depth, *volume.shape[1:])):
                for z, raw in zip(part.z, volume.read(part), strict=True):
                    for x in (window.x for window in windows):
                        image = raw[:, x.start - box.x.start : x.stop - box.x.start]
                        owners.append(z - sections.start)
                        yield to_model_scale(image, whole.resampling)

    for stack in _stacked(images()):
        for sample in TissueSample.each_of(stack, measure_squares(stack), whole.bar):
            samples[owners.popleft()].append(sample)
    return list(map(whole.section, samples))


def survey_in_memory(
    volume: Volume, images: Array, squares: Squares, whole: Survey
) -> list[Section]:
    """What `survey_sections` gives, for whole sections that have been read and measured."""
    side = int(SQUARE_PX * whole.resampling)
    windows = [box.coarsen(side) for box in _windows(volume, range(1), whole.resampling)]
    rows, columns = np.array([box.y for box in windows]), np.array([box.x for box in windows])
    part = np.s_[:, rows[:, :, None], columns[:, None]] if len(windows) > 1 else ...
    return [whole.section([s]) for s in TissueSample.each_of(images, squares, whole.bar, part)]


def _stacked(images: Iterator[Array]) -> Iterator[Array]:
    """Stacks neighbours of one shape and type, as a NumPy call costs more than a small window."""
    for _, alike in groupby(images, lambda image: (image.shape, image.dtype)):
        for first in alike:
            yield np.stack([first, *islice(alike, BATCH_PX // first.size)])  # noqa: B031


def _read_together(volume: Volume, windows: list[Box]) -> list[list[Box]]:
    """A row of windows is one read if the file's rows are short and not cut into chunks."""
    width = volume.shape[2]
    if volume.chunks[2] in (1, width) and width <= SHORT_ROW_PX:
        return [list(row) for _, row in groupby(windows, lambda window: window.y)]
    return [[window] for window in windows]


def _windows(volume: Volume, sections: range, resampling: float) -> list[Box]:
    """A grid of windows over the sections; a short axis is taken whole."""
    side = int(WINDOW_PX * resampling)

    def spans(length: int) -> list[range]:
        if length <= 8 * side:
            return [range(length)]
        places = (np.arange(WINDOWS_PER_AXIS) + 0.5) / WINDOWS_PER_AXIS * (length // side)
        return [range(int(i) * side, (int(i) + 1) * side) for i in places]

    return [Box(sections, y, x) for y, x in product(*map(spans, volume.shape[1:]))]


def _search(volumes: Sequence[Volume], resampling: float) -> Iterator[list[Place]]:
    """First the windows of a few sections; then, for sparse tissue, everything in random order."""
    depths = np.cumsum([0] + [volume.shape[0] for volume in volumes])

    def locate(index: int) -> tuple[int, int]:
        which = int(np.searchsorted(depths, index, side="right")) - 1
        return which, int(index - depths[which])

    picks = np.unique(((np.arange(SECTIONS) + 0.5) / SECTIONS * depths[-1]).astype(int))
    yield [
        (which, window)
        for which, z in map(locate, picks)
        for window in _windows(volumes[which], range(z, z + 1), resampling)
    ]
    side = int(8 * WINDOW_PX * resampling)
    if sum(volume.box.size for volume in volumes) > LONG_SEARCH_PX:
        log.info("A first sample holds little tissue; looking through the volume for more.")
    # Sections that are no larger than that, the first batch has already seen whole.
    for index in np.random.default_rng(0).permutation(depths[-1]):
        which, z = locate(index)
        if max(volumes[which].shape[1:]) <= side and index in picks:
            continue
        for part in volumes[which].box.section(z).split((1, side, side)):
            yield [(which, part)]
