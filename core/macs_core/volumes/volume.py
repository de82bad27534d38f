"""What every reader returns."""

import math
import mmap
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from macs_core.box import Box, round_up
from macs_core.errors import BadVolume, TransientError, explained, require
from macs_core.grid import stacked
from macs_core.memory import note_freed
from macs_core.types import Array, Triple

MAX_SIDE_PX = 1 << 21
MAX_PIXELS = 10**15
MAX_CHUNK_BYTES = 1 << 30
"""Beyond any real volume, so that a damaged header is refused before it fills the memory."""
CACHE_BYTES = 128 << 20
BAND_BYTES = 16 << 20

Spacing = tuple[float | None, float | None, float | None]
"""Nanometres along z, y and x, where known."""
UNKNOWN: Spacing = (None, None, None)


@dataclass(frozen=True)
class Volume:
    """A lazy z, y, x array."""

    name: str
    """The path or address that opens it again."""
    format: str
    shape: Triple
    dtype: np.dtype[Any]
    chunks: Triple
    """The piece that the file decodes at once."""
    fetch: Callable[[Box], Array]
    """Returns (z, y, x) or, with channels, (z, y, x, c)."""
    identify: Callable[[], str]
    """Returns a text that changes when its files or metadata do. It must be quick."""
    spacing_nm: Spacing = UNKNOWN
    offset: Triple = (0, 0, 0)
    """Where pixel 0, 0, 0 lies in a viewer's coordinates."""
    notes: list[str] = field(default_factory=list)
    """How anything unusual about the file was understood."""
    stored_axes: dict[str, str] = field(default_factory=dict)
    """For a bare Zarr or N5 array: each axis as a viewer names it, to z, y, x or "" for others."""
    stored: bool = False
    """It reads as the numbers in the file, and not as a palette shows them."""
    identify_chunks: Callable[[], str] = str
    """For a store on disk: like `identify`, for its chunk files, of which there may be millions."""

    def __post_init__(self) -> None:
        size = " × ".join(f"{n:,}" for n in self.shape)
        require(min(self.shape) > 0, f"{self.name} is empty: its shape is {size}.")
        require(
            max(self.shape) <= MAX_SIDE_PX and math.prod(self.shape) <= MAX_PIXELS,
            f"{self.name} claims a shape of {size}, past the limit of {MAX_SIDE_PX:,} px a side "
            "and a petapixel in all. Its header may be damaged.",
        )
        require(self.dtype.kind in "buif", f"{self.name} holds {self.dtype}, not grey levels.")
        require(
            math.prod(self.chunks) * self.dtype.itemsize <= MAX_CHUNK_BYTES,
            f"{self.name} is compressed in pieces of {self.chunks} px, past the limit of 1 GiB "
            "a piece. Save it as a tiled or uncompressed TIFF, or with smaller chunks.",
        )

    @cached_property
    def quick_identity(self) -> str:
        """Enough for a worker to know that it sees the volume that its job means."""
        return self._identified(self.identify)

    @cached_property
    def identity(self) -> str:
        """Changes with anything in the volume that can change a result."""
        return self.quick_identity + self._identified(self.identify_chunks)

    def has_changed(self) -> bool:
        """Since `identity` was first asked for."""
        try:
            return self.identity != "".join(
                map(self._identified, (self.identify, self.identify_chunks))
            )
        except BadVolume:
            return True

    def _identified(self, identify: Callable[[], str]) -> str:
        with explained(f"Cannot read {self.name}", BadVolume):
            facts = self.shape, self.dtype.name, self.spacing_nm, self.offset, identify()
        return sha256(ascii(facts).encode()).hexdigest()[:16]

    @property
    def box(self) -> Box:
        return Box.of(self.shape)

    def read(self, box: Box) -> Array:
        """The grey levels in `box`."""
        data = self.read_channels(box)
        if data.ndim == 3:
            return data
        first, *others = np.moveaxis(colour_channels(data), -1, 0)
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise BadVolume(
                f"{self.name} is a true colour image: its channels differ. "
                "Save the channel that holds the EM as a grey image."
            )
        return np.ascontiguousarray(first)

    def read_channels(self, box: Box) -> Array:
        """(z, y, x) or, where the file has colours or transparency, (z, y, x, channel)."""
        with explained(f"Cannot read {self.name} at {box}", BadVolume):
            try:
                data = self._fetch_in_bands(box)
            except FileNotFoundError as error:  # It was there when the volume was opened.
                raise TransientError(f"{error.filename} has disappeared.") from error
        native = np.uint8 if data.dtype.kind == "b" else data.dtype.newbyteorder("=")
        return data.astype(native, copy=False)

    def _fetch_in_bands(self, box: Box) -> Array:
        """A library holds every chunk of a read at once, which would double a deep block."""
        row_bytes = len(box.z) * len(box.x) * self.dtype.itemsize
        rows = round_up(BAND_BYTES // row_bytes + 1, self.chunks[1])
        if len(box.y) <= rows:
            return self.fetch(box)

        def fetch_band(band: Box) -> Array:
            note_freed()
            return self.fetch(band)

        return _assemble(box, (self.shape[0], rows, self.shape[2]), fetch_band)


def colour_channels(data: Array) -> Array:
    """Grey, or red, green and blue, of an array whose last axis may end with alpha."""
    return data[..., : 1 if data.shape[-1] <= 2 else 3]


def alpha_channel(data: Array) -> Array | None:
    return data[..., -1] if data.shape[-1] in (2, 4) else None


def identify_files(paths: Iterable[Path | os.DirEntry[str]]) -> str:
    """By name, size and time of change: reading terabytes to hash them would double a job."""
    total = 0
    for path in paths:
        stat = path.stat()
        facts = os.fspath(path), stat.st_size, stat.st_mtime_ns
        total += int.from_bytes(sha256(ascii(facts).encode()).digest())
    return f"{total:x}"


@cached(
    LRUCache(CACHE_BYTES, getsizeof=lambda piece: min(max(piece.nbytes, 4096), CACHE_BYTES)),
    key=lambda key, decode: key,
    condition=threading.Condition(),
)
def decoded(key: Hashable, decode: Callable[[], Array]) -> Array:
    """Keeps recent strips, tiles and images, since neighbouring blocks share them."""
    piece = decode()
    note_freed(piece.nbytes)
    return piece


def read_raw(
    path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], box: Box
) -> Array:
    """Part of an uncompressed section. The map lasts one read, so its pages do not pile up."""
    row = math.prod(shape[1:]) * dtype.itemsize
    start = offset + box.y.start * row
    skip = start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        if len(box.x) == shape[1]:  # For whole rows, a read is quicker than a map.
            return np.fromfile(
                file, dtype, len(box.y) * math.prod(shape[1:]), offset=start
            ).reshape(len(box.y), *shape[1:])
        length = skip + len(box.y) * row
        pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start - skip)
    return np.array(np.ndarray((len(box.y), *shape[1:]), dtype, pages, skip)[:, box.slices[2]])


def by_section(read: Callable[[int, Box], Array]) -> Callable[[Box], Array]:
    return lambda box: stacked([read(z, box) for z in box.z])


def from_chunks(shape: Triple, decode: Callable[[Triple], Array]) -> Callable[[Box], Array]:
    """Reads boxes, given a way to decode the chunk of `shape` that starts at a position."""
    token = object()

    def part_of_chunk(part: Box) -> Array:
        z, y, x = (a // n * n for a, n in zip(part.start, shape, strict=True))
        chunk = decoded((token, z, y, x), partial(decode, (z, y, x)))
        return chunk[part.within(Box.at((z, y, x), shape))]

    return lambda box: _assemble(box, shape, part_of_chunk)


def _assemble(box: Box, grid: Triple, fetch: Callable[[Box], Array]) -> Array:
    out = None
    for part in box.split(grid):
        data = fetch(part)
        if out is None:
            out = np.empty(box.shape + data.shape[3:], data.dtype)
        out[part.within(box)] = data
    assert out is not None
    return out
