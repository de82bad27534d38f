"""What is settled about a volume before a job: where grey levels lie, and which way up.

Samples sit at places that follow from the volume's shape alone, so the file format, the blocks
and the region of a job cannot show in the result.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, product

import numpy as np

from macs_deploy.core.box import Box
from macs_deploy.core.errors import MacsError, require_choice
from macs_deploy.core.grid import pad_to, repeat, shrink
from macs_deploy.core.intensity import Levels, measure_levels, normalise, ridge_sign
from macs_deploy.core.progress import log
from macs_deploy.core.tissue import SQUARE_PX, Squares, measure_squares
from macs_deploy.core.types import Array, Bytes, Mask
from macs_deploy.core.volumes import Volume

CONTRASTS = ("auto", "dark", "bright")
WINDOW_PX = 128
WINDOWS_PER_AXIS = 6
SECTIONS = 6
ENOUGH_WINDOWS = 16
FAINTEST_TISSUE = 0.17
"""As a share of the structure of the volume's strong tissue."""
LONG_SEARCH_PX = 10**9
READ_BYTES = 32 << 20
BATCH_PX = 1 << 20
SHORT_ROW_PX = 8192


@dataclass(frozen=True)
class Survey:
    levels: Levels
    """Of the whole volume; they serve sections whose own sample holds too little tissue."""
    floor: float
    """Structure below this, in grey levels, is resin."""
    windows: list[Bytes] = field(repr=False, compare=False)
    """A few normalised pieces of tissue, for spot checks."""

    @property
    def bright_membranes(self) -> bool:
        return self.levels.std < 0

    def section_levels(self, samples: Array) -> Levels:
        mean, std = measure_levels(samples) if len(samples) >= 256 else self.levels
        return Levels(mean, -abs(std) if self.bright_membranes else abs(std))


def resampled(image: Array, factor: float) -> Array:
    """`image` at the model's pixel size, filled up to whole squares."""
    return pad_to(image if factor == 1 else shrink(image.astype(np.float32), factor), SQUARE_PX)


def survey(volumes: Sequence[Volume], factor: float = 1.0, contrast: str = "auto") -> Survey:
    """Several volumes are surveyed as one, as the images of a dataset are."""
    require_choice("--membranes", contrast, CONTRASTS)
    whole = _survey(_search(volumes, factor), contrast)
    if whole is None:
        raise MacsError(
            f"{volumes[0].name} holds no tissue: it is blank, or noise without structure."
        )
    return whole


def quick_survey(volume: Volume) -> Survey | None:
    """From the first sample alone, which may miss sparse tissue."""
    return _survey(islice(_search([volume], 1.0), 1), "auto")


def _survey(batches: Iterator[Iterator[Array]], contrast: str) -> Survey | None:
    found: list[tuple[Array, Squares]] = []
    for images in batches:
        pieces = (
            image[part.slices[1:]]
            for image in images
            if image.min() < image.max()
            for part in Box.of_image(image).split((1, WINDOW_PX, WINDOW_PX))
        )
        for stack in _stacked(pieces):
            squares = measure_squares(stack)
            kept = np.flatnonzero(squares.tissue(0).mean((1, 2)) > 0.5).tolist()
            found += [(stack[i].copy(), squares[i]) for i in kept]
        if len(found) >= ENOUGH_WINDOWS:
            break
    if not found:
        return None

    structure = np.concatenate([squares.structure.ravel() for _, squares in found])
    floor = FAINTEST_TISSUE * float(np.percentile(structure, 95))
    marked = [(w, squares, squares.tissue(floor)) for w, squares in found]
    marked = [entry for entry in marked if entry[2].mean() > 0.5] or marked
    levels = measure_levels(np.concatenate([tissue_samples(w, tissue) for w, _, tissue in marked]))
    # A padding edge is the strongest line there is, so such windows get no vote on polarity.
    windows = [w for w, s, _ in marked if not s.padded.any()] or [w for w, *_ in marked]
    windows = windows[:: 1 + len(windows) // 48]
    greys = [normalise(w, measure_levels(w[::2, ::2].ravel())) for w in windows]
    if contrast == "auto":
        contrast = "bright" if np.mean([ridge_sign(grey) for grey in greys]) < 0 else "dark"
    if contrast == "bright":
        return Survey(Levels(levels.mean, -levels.std), floor, [~grey for grey in greys])
    return Survey(levels, floor, greys)


def section_levels(volume: Volume, sections: range, factor: float, whole: Survey) -> list[Levels]:
    """Each section's own levels, from its tissue. Sections that share chunks are read together."""
    samples: list[list[Array]] = [[] for _ in sections]
    owners: deque[int] = deque()

    def images() -> Iterator[Array]:
        for windows in _read_together(volume, _windows(volume, sections, factor)):
            box = Box.around(windows)
            depth = max(1, READ_BYTES // (box.size // len(sections) * volume.dtype.itemsize))
            for part in box.split((depth, *volume.shape[1:])):
                for z, raw in zip(part.z, volume.read(part), strict=True):
                    for x in (window.x for window in windows):
                        image = raw[:, x.start - box.x.start : x.stop - box.x.start]
                        owners.append(z - sections.start)
                        yield resampled(image, factor)

    for stack in _stacked(images()):
        for image, tissue in zip(stack, measure_squares(stack).tissue(whole.floor), strict=True):
            samples[owners.popleft()].append(tissue_samples(image, tissue))
    return [whole.section_levels(values) for values in map(np.concatenate, samples)]


def is_sampled_whole(volume: Volume, factor: float) -> bool:
    return len(_windows(volume, range(1), factor)) == 1


def _stacked(images: Iterator[Array]) -> Iterator[Array]:
    """Neighbours of one shape and type, together: a small window costs less than a call does."""
    for _, alike in groupby(images, lambda image: (image.shape, image.dtype)):
        for first in alike:
            yield np.stack([first, *islice(alike, BATCH_PX // first.size)])  # noqa: B031


def _read_together(volume: Volume, windows: list[Box]) -> list[list[Box]]:
    """A row of windows is one read if the file's rows are short and not cut into chunks."""
    width = volume.shape[2]
    if volume.chunks[2] in (1, width) and width <= SHORT_ROW_PX:
        return [list(row) for _, row in groupby(windows, lambda window: window.y)]
    return [[window] for window in windows]


def tissue_samples(image: Array, tissue: Mask) -> Array:
    sparse = image[2::4, 2::4]
    return sparse.flatten() if tissue.all() else sparse[repeat(tissue, SQUARE_PX // 4)]


def _windows(volume: Volume, sections: range, factor: float) -> list[Box]:
    """A grid of windows over the sections; a short axis is taken whole."""
    side = int(WINDOW_PX * factor)

    def spans(length: int) -> list[range]:
        if length <= 8 * side:
            return [range(length)]
        places = (np.arange(WINDOWS_PER_AXIS) + 0.5) / WINDOWS_PER_AXIS * (length // side)
        return [range(int(i) * side, (int(i) + 1) * side) for i in places]

    return [Box(sections, y, x) for y, x in product(*map(spans, volume.shape[1:]))]


def _search(volumes: Sequence[Volume], factor: float) -> Iterator[Iterator[Array]]:
    """First the windows of a few sections; then, for sparse tissue, everything in random order."""
    depths = np.cumsum([0] + [volume.shape[0] for volume in volumes])

    def locate(index: int) -> tuple[Volume, int]:
        which = int(np.searchsorted(depths, index, side="right")) - 1
        return volumes[which], int(index - depths[which])

    picks = np.unique(((np.arange(SECTIONS) + 0.5) / SECTIONS * depths[-1]).astype(int))
    yield (
        resampled(volume.read(window)[0], factor)
        for volume, z in map(locate, picks)
        for window in _windows(volume, range(z, z + 1), factor)
    )
    side = int(8 * WINDOW_PX * factor)
    if sum(volume.box.size for volume in volumes) > LONG_SEARCH_PX:
        log.info("A first sample holds little tissue; looking through the volume for more.")
    # Sections that are no larger than that, the first batch has already seen whole.
    for index in np.random.default_rng(0).permutation(depths[-1]):
        volume, z = locate(index)
        if max(volume.shape[1:]) <= side and index in picks:
            continue
        for part in volume.box.section(z).split((1, side, side)):
            yield iter([resampled(volume.read(part)[0], factor)])
