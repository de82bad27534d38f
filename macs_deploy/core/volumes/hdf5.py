"""HDF5, as `file.h5` or `file.h5/path/inside`."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import imagecodecs
import numpy as np

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require
from macs_deploy.core.types import Array, Triple
from macs_deploy.core.volumes.arrays import array_volume
from macs_deploy.core.volumes.containers import choose_array
from macs_deploy.core.volumes.spacing import from_attributes
from macs_deploy.core.volumes.volume import Volume, from_chunks, identify_files

MIN_CACHED_CHUNK = 1 << 14


def open_hdf5(path: Path, inside: str) -> Volume:
    file = h5py.File(path, "r")
    found: list[str] = []

    def collect(_: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.ndim >= 2 and sorted(item.shape)[-2] > 4:
            found.append(item.name.lstrip("/"))

    if inside and inside not in file:
        file.visititems(collect)
        require(False, f"{path} has no {inside}. It holds: {', '.join(found[:8]) or 'no volume'}.")
    dataset = file[inside or "/"]
    if isinstance(dataset, h5py.Group):
        dataset.visititems(collect)
        dataset = file[choose_array(str(path), found)]
    volume = array_volume(
        dataset,
        f"{path}{dataset.name}",
        f"HDF5 ({dataset.compression or 'uncompressed'})",
        lambda: identify_files([path]) + dataset.name,
        axes=_axes(dataset),
        chunks=dataset.chunks,
        spacing_nm=from_attributes(dataset.attrs),
    )
    if not dataset.compression or math.prod(volume.chunks) < MIN_CACHED_CHUNK:
        return volume
    plain_gzip = dataset.compression == "gzip" and dataset.id.get_create_plist().get_nfilters() == 1
    direct = plain_gzip and dataset.shape == volume.shape and not volume.notes

    def chunk(start: Triple) -> Array:
        # h5py inflates on one thread and holds the GIL meanwhile; libdeflate does neither.
        if direct and dataset.id.get_chunk_info_by_coord(start).size:
            skipped, data = dataset.id.read_direct_chunk(start)
            size = math.prod(volume.chunks) * volume.dtype.itemsize
            raw = data if skipped else imagecodecs.deflate_decode(data, out=size)
            return np.frombuffer(raw, volume.dtype).reshape(volume.chunks)
        return volume.fetch(Box.at(start, volume.chunks) & volume.box)

    return replace(volume, fetch=from_chunks(volume.chunks, chunk))


def _axes(dataset: Any) -> str:
    if "axistags" in dataset.attrs:  # ilastik
        return "".join(axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"])
    return "".join(dimension.label[:1] for dimension in dataset.dims).lower()
