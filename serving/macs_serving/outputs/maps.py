"""Writers of uint8 maps, and of ids, in the volume's shape: OME-Zarr and BigTIFF."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorstore as ts
import tifffile

from macs_core.box import Box, ceil_div
from macs_core.errors import explained, require
from macs_core.grid import resample
from macs_core.preprocessing.target import Target
from macs_core.staging import require_outside, whole_file
from macs_core.types import Array, Triple
from macs_core.volumes import Volume
from macs_core.volumes.kvstore import on_disk
from macs_serving.blocks.shards import Shard

KEY = "macs_deploy"
CHUNK_PX = 1024
SMALLEST_CHUNK_PX = 64
"""Blocks are multiples of this, so that no two of them write to one chunk."""
ID_CODEC = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 0}
MAP_CODEC = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0}
"""With zstd, a map would be a sixth smaller, and take nearly twice as long to write."""


class Sink(Protocol):
    def put(self, box: Box, values: Array) -> None:
        """One section, or several. Called from several threads, and perhaps again for a box."""

    def flush(self) -> None:
        """Make everything put so far last."""


def stored_key(path: Path) -> str | None:
    """The key of the job that wrote this map, if we did."""
    try:
        if path.is_dir():
            return str(json.loads((path / ".zattrs").read_bytes())[KEY]["job"])
        with tifffile.TiffFile(path) as tiff:
            return str(tiff.pages.first.software).removeprefix(f"{KEY} ")
    except (OSError, ValueError, KeyError):
        return None


def check_output(path: Path, shard: Shard, volume: Volume) -> None:
    require(path.suffix.lower() in (".zarr", ".tif", ".tiff"), f"{path} must end in .zarr or .tif.")
    require(
        shard.count == 1 or path.suffix.lower() == ".zarr",
        "Several nodes cannot safely write to one TIFF. With --shard, write to .zarr.",
    )
    require_outside(path, [volume.name])


def open_sink(
    path: Path, name: str, target: Target, block: Triple, key: str, ids: np.dtype[Any] | None = None
) -> Sink:
    """`ids` is their type, if the values are ids and not a map."""
    if path.suffix.lower() == ".zarr":
        return ZarrSink(path, name, target, block, key, ids)
    return TiffSink(path, target, key, ids or np.dtype(np.uint8))


def read_level(path: Path, box: Box) -> Array:
    """From a Zarr of ours, without the cache that a `Volume` would fill."""
    with explained(f"Cannot read {path}"):
        store = ts.open({"driver": "zarr", "kvstore": on_disk(path / "0")}, read=True).result()
        return store[box.slices].read().result()


def _spacing_nm(target: Target) -> tuple[float, float, float] | None:
    size = target.pixel_size_nm
    return (target.volume.spacing_nm[0] or size, size, size) if size else None


class ZarrSink:
    """OME-Zarr 0.4, the version that the most viewers open.

    Each block writes its own part of the pyramid. Chunks shrink with the level, so that no two
    blocks ever share one.
    """

    def __init__(
        self,
        path: Path,
        output: str,
        target: Target,
        block: Triple,
        key: str,
        ids: np.dtype[Any] | None,
    ) -> None:
        self._path, self._output, self._shape = path, output, target.volume.shape
        self._ids, (depth, height, width) = ids, self._shape
        if ids:
            thick = min(block[0], depth)
            largest = CHUNK_PX // (8 if thick > 16 else 4 if thick > 1 else 1)
        else:  # Small sections share a chunk, since each file takes a while to write.
            fitting = CHUNK_PX**2 // (height * width) or 1
            thick, largest = math.gcd(block[0], 1 << (fitting.bit_length() - 1)), CHUNK_PX
        side = math.gcd(*block[1:])
        count = 1
        while max(height, width) >> count >= 256 and side % (SMALLEST_CHUNK_PX << count) == 0:
            count += 1
        self._step = 1 << (count - 1)
        self._levels = []
        for level in range(count):
            shape = [depth, ceil_div(height, 1 << level), ceil_div(width, 1 << level)]
            chunk = math.gcd(side >> level, largest)
            metadata = {
                "shape": shape,
                "chunks": [thick, min(chunk, shape[1]), min(chunk, shape[2])],
                "dtype": ids.str if ids else "|u1",
                "fill_value": 0,
                "dimension_separator": "/",
                "compressor": ID_CODEC if ids else MAP_CODEC,
            }
            spec = {"driver": "zarr", "kvstore": on_disk(path / str(level)), "metadata": metadata}
            with explained(f"Cannot write {path}"):
                self._levels.append(ts.open(spec, create=True, open=True).result())
        (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
        attributes = {
            "multiscales": [self._multiscales(target)],
            KEY: {"job": key, "format_version": 1},
        }
        if ids:
            attributes["image-label"] = {"version": "0.4"}
        (path / ".zattrs").write_text(json.dumps(attributes, indent=2))

    def _multiscales(self, target: Target) -> dict[str, Any]:
        spacing = _spacing_nm(target)
        base = np.array(spacing or (1.0, 1.0, 1.0))

        def transforms(resampling: int) -> list[dict[str, Any]]:
            scale = base * (1, resampling, resampling)
            corner = base * target.volume.offset + (scale - base) / 2
            return [
                {"type": "scale", "scale": scale.tolist()},
                {"type": "translation", "translation": corner.tolist()},
            ]

        unit = {"unit": "nanometer"} if spacing else {}
        return {
            "version": "0.4",
            "name": self._output,
            "axes": [{"name": name, "type": "space", **unit} for name in "zyx"],
            "datasets": [
                {"path": str(level), "coordinateTransformations": transforms(1 << level)}
                for level in range(len(self._levels))
            ],
        }

    def put(self, box: Box, values: Array) -> None:
        stack = values.reshape(box.shape)
        if (snapped := box.snap(self._step) & box.of(self._shape)) != box:
            whole = np.zeros(snapped.shape, stack.dtype)
            whole[box.within(snapped)] = stack
            stack, box = whole, snapped
        with explained(f"Cannot write {self._path}"):
            writes = []
            for level, store in enumerate(self._levels):
                if level:  # Ids cannot be averaged.
                    stack = (
                        stack[:, ::2, ::2]
                        if self._ids
                        else np.stack([resample(s, 2) for s in stack])
                    )
                    box = box.coarsen(2)
                writes.append(
                    store[box.slices].write(stack, can_reference_source_data_indefinitely=True)
                )
            for write in writes:
                write.result()

    def flush(self) -> None:
        """`put` returns only once its chunks are on disk."""


class TiffSink:
    """One uncompressed OME BigTIFF, laid out at the start and then filled in any order."""

    def __init__(self, path: Path, target: Target, key: str, dtype: np.dtype[Any]) -> None:
        self._path, self._shape = path, target.volume.shape
        if not path.exists():
            needed, free = target.extent.size * dtype.itemsize, shutil.disk_usage(path.parent).free
            require(needed < free, f"The disk has {free:,} bytes free; the TIFF needs {needed:,}.")
            metadata: dict[str, Any] = {"axes": "ZYX"}
            for axis, size in zip("ZYX", _spacing_nm(target) or (), strict=False):
                metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": "nm"}
            with whole_file(path) as draft:
                tifffile.imwrite(
                    draft,
                    shape=self._shape,
                    dtype=dtype,
                    bigtiff=True,
                    ome=True,
                    photometric="minisblack",
                    metadata=metadata,
                    software=f"{KEY} {key}",
                )
        with tifffile.TiffFile(path) as tiff:
            self._start = tiff.pages.first.dataoffsets[0]

    def put(self, box: Box, values: Array) -> None:
        (_, top, left), (_, height, width) = box.start, self._shape
        # Not through a memory map, where a full disk is a crash and not an error.
        with self._path.open("r+b") as file:
            for z, section in zip(box.z, values.reshape(box.shape), strict=True):
                for y, run in enumerate([section] if len(box.x) == width else section, top):
                    file.seek(self._start + ((z * height + y) * width + left) * values.itemsize)
                    file.write(run.tobytes())

    def flush(self) -> None:
        with self._path.open("r+b") as file:
            os.fsync(file.fileno())
