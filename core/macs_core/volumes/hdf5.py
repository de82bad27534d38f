"""HDF5, as `file.h5` or `file.h5/path/inside`."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import imagecodecs
import numpy as np

from macs_core.box import Box
from macs_core.errors import MacsError, require
from macs_core.types import Array, Triple
from macs_core.volumes.arrays import array_volume
from macs_core.volumes.containers import choose_array
from macs_core.volumes.spacing import from_attributes
from macs_core.volumes.volume import Volume, from_chunks, identify_files

MIN_CACHED_CHUNK = 1 << 14
"""In pixels. h5py reads smaller chunks quicker than our cache can, one call at a time."""
MAX_NESTING = 16


def open_hdf5(path: Path, inside: str) -> Volume:
    file = h5py.File(path, "r")
    if inside and not _exists(file, inside):
        found = ", ".join(list(_volumes(file, ""))[:8]) or "no volume"
        raise MacsError(f"{path} has no {inside}. It holds: {found}.")
    if isinstance(file[inside or "/"], h5py.Group):
        inside = choose_array(str(path), list(_volumes(file, inside)))
    # Behind a link, a dataset has another name and perhaps another file. Ours is the user's.
    dataset, (group, _, name) = file[inside], inside.rpartition("/")
    files = {path, *_files_of(dataset)}
    volume = array_volume(
        dataset,
        f"{path}/{inside}",
        f"HDF5 ({dataset.compression or 'uncompressed'})",
        lambda: identify_files(files) + inside,
        axes=_axes(dataset),
        chunks=dataset.chunks,
        spacing_nm=from_attributes(dataset.attrs, file[group or "/"].attrs, name),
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


def _exists(file: Any, inside: str) -> bool:
    """A link to a missing file is an error of its own, which names that file."""
    parts = inside.split("/")
    for name in ("/".join(parts[: n + 1]) for n in range(len(parts))):
        if file.get(name) is None:
            if isinstance(link := file.get(name, getlink=True), h5py.ExternalLink):
                raise MacsError(_missing(f"{file.filename}/{name}", link.filename, link.path))
            return False
    return True


def _missing(dataset: str, file: str, inside: str = "") -> str:
    what = f"{inside} in {file}" if inside else file
    return f"{dataset} keeps its pixels in {what}, which is missing. Put it back where it was."


def _volumes(file: Any, group: str, seen: set[Any] | None = None) -> Iterator[str]:
    """The arrays below `group` that could be images. Unlike h5py's own walk, this follows links."""
    seen = set() if seen is None else seen
    for name in (f"{group}/{child}".lstrip("/") for child in file[group or "/"]):
        if _exists(file, name) and (item := file[name]).id not in seen:
            seen.add(item.id)
            if isinstance(item, h5py.Group):
                yield from _volumes(file, name, seen)
            elif isinstance(item, h5py.Dataset) and item.ndim >= 2 and sorted(item.shape)[-2] > 4:
                yield name


def _files_of(dataset: Any, depth: int = 0) -> set[Path]:
    """All that hold its pixels. HDF5 itself reads a missing part of a virtual dataset as blank."""
    home = Path(dataset.file.filename).resolve()
    name = f"{home}{dataset.name}"
    require(depth < MAX_NESTING, f"The virtual dataset {name} refers to itself.")
    files = {home, *(Path(raw).resolve() for raw, _, _ in dataset.external or ())}
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for file, inside in {(source.file_name, source.dset_name) for source in sources}:
        # The places in which HDF5 looks, in its order.
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(home.parent))
        folders: list[str | Path] = [
            *filter(None, prefixes.split(os.pathsep)),
            home.parent,
            Path.cwd(),
        ]
        tail = Path(file).name if Path(file).is_absolute() else file
        places = [Path(file)] * Path(file).is_absolute() + [Path(f, tail) for f in folders]
        path = home if file == "." else next(filter(Path.is_file, places), None)
        require(path, _missing(name, file))
        with h5py.File(path, "r") as opened:
            require(_exists(opened, inside.lstrip("/")), _missing(name, file, inside))
            files |= _files_of(opened[inside], depth + 1)
    return files


def _axes(dataset: Any) -> str:
    if "axistags" in dataset.attrs:  # ilastik
        return "".join(axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"])
    return "".join(dimension.label[:1] for dimension in dataset.dims).lower()
