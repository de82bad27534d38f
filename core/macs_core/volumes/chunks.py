"""The pixels of a Zarr, N5 or precomputed array.

tensorstore reads nearly all of them, and quickly. The classes here cover what it refuses, and
what it would take for absent chunks.
"""

import bz2
import gzip
import lzma
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tensorstore as ts

from macs_core.errors import TransientError, is_transient
from macs_core.threads import usable_cores
from macs_core.types import Array
from macs_core.volumes.kvstore import CONTEXT, Files, Json, is_forbidden, is_remote, kvstore_spec

PRECOMPUTED = "neuroglancer_precomputed"
PACKED: dict[str, Callable[[bytes], Any]] = {
    ".gz": gzip.decompress,
    ".br": imagecodecs.brotli_decode,
    ".zstd": imagecodecs.zstd_decode,
    ".xz": lzma.decompress,
    ".bz2": bz2.decompress,
}
"""On a disk, CloudVolume compresses each precomputed chunk and adds one of these suffixes."""

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Pixels:
    """N5 and precomputed store x first. Here their axes are reversed, so that x comes last."""

    array: Any
    chunks: list[int]
    labels: list[str]
    """The axes' names, in the order in which they are stored."""
    origin: tuple[int, ...] = ()
    one_chunk: Any = None
    """Like `array`, for slices within one chunk. It serves where `array` cannot do more at once."""


def open_pixels(files: Files, driver: str, attributes: Json) -> Pixels:
    spec: Json = {"driver": driver, "kvstore": kvstore_spec(files.address)}
    try:
        store = _open(spec)
    except ValueError as error:
        if not driver.startswith("zarr") or is_transient(error):
            raise
        from macs_core.volumes.zarr_python import open_zarr

        plain = open_zarr(files, 3 if driver == "zarr3" else 2)
        names = getattr(plain.metadata, "dimension_names", None) or [""] * plain.ndim
        return Pixels(plain, list(plain.chunks), [name or "" for name in names])

    turned = store.T if driver in ("n5", PRECOMPUTED) else store
    chunks = [n or 1 for n in turned.chunk_layout.read_chunk.shape or ()]
    array: Any = turned.translate_to[0]
    one_chunk = None
    if driver == PRECOMPUTED and _has_packed_chunks(files, attributes, store):
        array = one_chunk = _Sliced(array, _unpacker(files, store))
    elif is_remote(files.address):
        one_chunk = _Sliced(array, _forbidden_as_absent(array, spec))
    return Pixels(array, chunks, list(store.domain.labels), tuple(turned.origin), one_chunk)


def _open(spec: Json) -> ts.TensorStore:
    # One pool bounds the memory of all volumes together. With a resource of its own, a volume
    # that is opened again has a cache of its own, and sees no chunk from before it changed.
    own = {"data_copy_concurrency": {"limit": usable_cores()}}
    spec = spec | {"recheck_cached_data": False, "context": own}
    return ts.open(spec, read=True, context=CONTEXT).result()


class _Sliced:
    """Has the shape and type of `array`, and gets each slice of it from `read`."""

    def __init__(self, array: ts.TensorStore, read: Callable[[Index], Array]) -> None:
        self.shape, self.dtype, self._read = array.shape, array.dtype.numpy_dtype, read

    def __getitem__(self, index: tuple[int | slice, ...]) -> Array:
        spans = (i if isinstance(i, slice) else slice(i, i + 1) for i in index)
        place = tuple(
            slice(*span.indices(n)[:2]) for span, n in zip(spans, self.shape, strict=True)
        )
        return self._read(place)[tuple(slice(None) if isinstance(i, slice) else 0 for i in index)]


def _forbidden_as_absent(array: ts.TensorStore, spec: Json) -> Callable[[Index], Array]:
    def read(place: Index) -> Array:
        try:
            return np.asarray(array[place].read().result())
        except ValueError as error:
            if not is_forbidden(error):
                raise
            files = Files(spec["kvstore"].rstrip("/"))
            # A server that says "not found" when it means that has really refused this chunk.
            if files.read("no-such-file") is None and not files.forbidden:
                raise
        try:
            _open(spec)  # So has one whose permission has expired, and then this fails too.
        except ValueError as error:
            raise TransientError(f"{files.address} no longer allows access.") from error
        fill = 0 if array.fill_value is None else np.ravel(array.fill_value)[0]
        return np.full(array[place].shape, fill, array.dtype.numpy_dtype)

    return read


def _chunk_name(store: ts.TensorStore, place: Index) -> str:
    """Within its scale's folder. `place` is (channel, z, y, x), counted from 0."""
    ends = zip(place[:0:-1], store.origin, strict=False)
    return "_".join(f"{part.start + origin}-{part.stop + origin}" for part, origin in ends)


def _has_packed_chunks(files: Files, info: Json, store: ts.TensorStore) -> bool:
    scale = info["scales"][0]
    if scale.get("sharding"):
        return False
    if (folder := Path(files.address, scale["key"])).is_dir():
        with os.scandir(folder) as entries:
            return any(entry.name.endswith(tuple(PACKED)) for entry in islice(entries, 4096))
    # A server cannot be listed, so a few chunks along the diagonal stand for all.
    shape, chunk = np.array(store.T.shape), np.array(store.T.chunk_layout.read_chunk.shape)
    for share in 0.5, 0, 0.25, 0.75:
        start = (shape * share).astype(int) // chunk * chunk
        name = _chunk_name(store, tuple(map(slice, start, np.minimum(start + chunk, shape))))
        for suffix in "", *PACKED:
            if files.read(f"{scale['key']}/{name}{suffix}") is not None:
                return bool(suffix)
    return False


def _unpacker(files: Files, store: ts.TensorStore) -> Callable[[Index], Array]:
    info, folder = files.read("info"), files.read_json("info")["scales"][0]["key"]

    def read(place: Index) -> Array:
        # tensorstore still decodes the chunk, from a store in memory that holds nothing else.
        memory, key = ts.KvStore.open("memory://").result(), f"{folder}/{_chunk_name(store, place)}"
        memory["info"] = info
        for suffix, unpack in (PACKED | {"": bytes}).items():
            if (data := files.read(key + suffix)) is not None:
                memory[key] = bytes(unpack(data))
                break
        one = ts.open({"driver": PRECOMPUTED}, kvstore=memory, read=True).result()
        return np.asarray(one.T.translate_to[0][place].read().result())

    return read
