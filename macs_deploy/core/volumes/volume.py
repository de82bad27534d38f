"""What every reader returns."""

import math
import mmap
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from macs_deploy.core.box import Box, round_up
from macs_deploy.core.errors import MacsError, explained, require
from macs_deploy.core.memory import churned
from macs_deploy.core.types import Array, Triple

MAX_SIDE_PX = 1 << 21
MAX_PIXELS = 10**15
MAX_CHUNK_BYTES = 1 << 30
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
    """Returns a text that changes when the data does."""
    spacing_nm: Spacing = UNKNOWN
    offset: Triple = (0, 0, 0)
    """Where pixel 0, 0, 0 lies in a viewer's coordinates."""
    notes: list[str] = field(default_factory=list)
    """How anything unusual about the file was understood."""
    stored_axes: dict[str, str] = field(default_factory=dict)
    """For a bare Zarr or N5 array: each axis as a viewer names it, to z, y, x or "" for others."""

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
    def identity(self) -> str:
        with explained(f"Cannot read {self.name}"):
            return self.identify()

    @property
    def box(self) -> Box:
        return Box.of(self.shape)

    def read(self, box: Box, *, colour: bool = False) -> Array:
        """The pixels in `box`. With `colour`, as for labels, each colour becomes one number."""
        with explained(f"Cannot read {self.name} at {box}"):
            data = self._fetch_in_bands(box)
        if data.ndim == 4:
            data = self._one_channel(data, colour)
        if data.dtype.kind == "f" and not np.isfinite(data).all():
            z, y, x = np.argwhere(~np.isfinite(data))[0] + box.start
            raise MacsError(
                f"{self.name} holds NaN or infinity at z={z}, y={y}, x={x}. "
                "Replace such pixels with a constant, which is then treated as padding."
            )
        native = np.uint8 if data.dtype.kind == "b" else data.dtype.newbyteorder("=")
        return data.astype(native, copy=False)

    def _fetch_in_bands(self, box: Box) -> Array:
        """A library holds every chunk of a read at once, which would double a deep block."""
        row_bytes = len(box.z) * len(box.x) * self.dtype.itemsize
        rows = round_up(BAND_BYTES // row_bytes + 1, self.chunks[1])
        if len(box.y) <= rows:
            return self.fetch(box)

        def fetch_band(band: Box) -> Array:
            churned()
            return self.fetch(band)

        return _assemble(box, (self.shape[0], rows, self.shape[2]), fetch_band)

    def _one_channel(self, data: Array, colour: bool) -> Array:
        first, *others = np.moveaxis(data[..., : 1 if data.shape[-1] == 2 else 3], -1, 0)
        if all(np.array_equal(first, other, equal_nan=True) for other in others):
            return np.ascontiguousarray(first)
        require(
            colour,
            f"{self.name} is a true colour image: its channels differ. "
            "Save the channel that holds the EM as a grey image.",
        )
        packed: Array = data[..., :3].astype(np.uint64) @ (1 << np.array([32, 16, 0], np.uint64))
        return packed


def identify_files(paths: Iterable[Path]) -> str:
    """By name, size and time of change: reading terabytes to hash them would double a job."""
    total = 0
    for path in paths:
        stat = path.stat()
        total ^= int(sha256(f"{path!r}{stat.st_size},{stat.st_mtime_ns}".encode()).hexdigest(), 16)
    return f"{total:x}"


@cached(
    LRUCache(CACHE_BYTES, getsizeof=lambda piece: min(max(piece.nbytes, 4096), CACHE_BYTES)),
    key=lambda key, decode: key,
    condition=threading.Condition(),
)
def decoded(key: Hashable, decode: Callable[[], Array]) -> Array:
    """Keeps recent strips, tiles and images, since neighbouring blocks share them."""
    piece = decode()
    churned(piece.nbytes)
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
    def fetch(box: Box) -> Array:
        sections = [read(z, box) for z in box.z]
        return sections[0][None] if len(sections) == 1 else np.stack(sections)

    return fetch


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
