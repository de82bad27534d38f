"""scores.zarr: float32 (channel, z, row, column), with NaN where nothing was scored."""

import math
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from macs_core.box import Box, round_up
from macs_core.errors import explained
from macs_core.types import Array, Triple
from macs_core.volumes.kvstore import on_disk
from macs_serving.scoring.quadrants import CHANNELS, RANKING

CHUNK_QUADRANTS = 1 << 10
FILE_QUADRANTS = 1 << 18
"""Many chunks share one file (a "shard" to Zarr), of about 16 MB before compression."""


def _spec(path: Path) -> dict[str, Any]:
    return {"driver": "zarr3", "kvstore": on_disk(path)}


def open_scores(path: Path) -> ts.TensorStore:
    with explained(f"Cannot read {path}"):
        return ts.open(_spec(path), read=True).result()


def file_shape(store: ts.TensorStore) -> Triple:
    _, depth, rows, columns = store.chunk_layout.write_chunk.shape or ()
    return depth or 1, rows or 1, columns or 1


def create_scores(
    path: Path, shape: Triple, quadrant_px: int, block_depth: int = 1
) -> ts.TensorStore:
    """Its files are at least as deep as the blocks, so that a block touches few of them."""
    depth, *plane = Box.of(shape).coarsen(quadrant_px).shape
    inner = [min(n, math.isqrt(CHUNK_QUADRANTS)) for n in plane]
    side = math.isqrt(FILE_QUADRANTS // block_depth)
    outer = [round_up(min(n, side), step) for n, step in zip(plane, inner, strict=True)]
    thin = min(depth, CHUNK_QUADRANTS // math.prod(inner))
    thick = round_up(min(depth, max(block_depth, FILE_QUADRANTS // math.prod(outer))), thin)
    codecs = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1, "checksum": True}}]
    # A ranking reads the first four channels only, so those have chunks to themselves.
    sharding = {"chunk_shape": [len(RANKING), thin, *inner], "codecs": codecs}
    grid = {"chunk_shape": [len(CHANNELS), thick, *outer]}
    metadata = {
        "shape": [len(CHANNELS), depth, *plane],
        "data_type": "float32",
        "fill_value": "NaN",
        "dimension_names": ["c", "z", "y", "x"],
        "chunk_grid": {"name": "regular", "configuration": grid},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": {"channels": list(CHANNELS), "quadrant_px": quadrant_px},
    }
    with explained(f"Cannot write {path}"):
        return ts.open(_spec(path) | {"metadata": metadata}, create=True, open=True).result()


def overlay_scores(source: Path, target: Path) -> None:
    """Copy the quadrants that `source` has scored, one stored file at a time."""
    scores = open_scores(source)
    shape, whole = file_shape(scores), Box(*map(range, scores.shape[1:]))
    with explained(f"Cannot merge {source} into {target}"):
        merged = ts.open(_spec(target), read=True, write=True).result()
        for file in source.glob("c/0/*/*/*"):
            if not file.name.isdecimal():  # A lock that a killed job left.
                continue
            z, y, x = (int(i) * n for i, n in zip(file.parts[-3:], shape, strict=True))
            where = (slice(None), *(Box.at((z, y, x), shape) & whole).slices)
            new, old = (store[where].read().result() for store in (scores, merged))
            merged[where].write(np.where(np.isnan(new), old, new)).result()


class ScoreSink:
    def __init__(self, path: Path, shape: Triple, quadrant_px: int, block_depth: int) -> None:
        self._path, self._cell_px = path, quadrant_px
        self._store = create_scores(path, shape, quadrant_px, block_depth)
        self._pending: deque[tuple[Box, Array]] = deque()

    def put(self, box: Box, values: Array) -> None:
        self._pending.append((box.coarsen(self._cell_px), values))

    def flush(self) -> None:
        # In a transaction, each file is rewritten once and not once for each block.
        with explained(f"Cannot write {self._path}"), ts.Transaction() as transaction:
            store = self._store.with_transaction(transaction)
            for _ in range(len(self._pending)):
                quadrants, values = self._pending.popleft()
                store[:, *quadrants.slices].write(values).result()
