"""The one reader behind every command that takes a volume, a mask or labels."""

import copyreg
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from macs_core.errors import SAME_FILES, BadVolume, MacsError, explained, require
from macs_core.volumes.arrays import open_array
from macs_core.volumes.folders import image_files, open_folder
from macs_core.volumes.images import IMAGE_SUFFIXES, open_image
from macs_core.volumes.spacing import pixel_size_nm
from macs_core.volumes.volume import Volume

__all__ = ["Volume", "VolumeLike", "image_files", "is_store", "open_volume", "pixel_size_nm"]

VolumeLike = Any
"""A path, an address, a `Volume`, or anything with `shape`, `dtype` and slicing."""

HDF5_SUFFIXES = (".h5", ".hdf", ".hdf5", ".he5")
MRC_SUFFIXES = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")
SCHEMES = ("http", "https", "s3", "gs")
_STORE_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json", "info")


def is_store(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _STORE_FILES)


def open_volume(source: VolumeLike, *, stored: bool = False) -> Volume:
    """An image reads as a viewer shows it. With `stored`, as for masks and labels, it reads as
    the numbers in the file, whatever palette or inverting look-up table goes with them."""
    if isinstance(source, Volume):
        return source
    if not isinstance(source, str | os.PathLike):
        return open_array(source)
    name = os.fspath(source)
    with explained(f"Cannot read {name}"):
        for viewer_prefix in ("precomputed://", "zarr://", "zarr2://", "zarr3://", "n5://"):
            name = name.removeprefix(viewer_prefix)
        if "://" not in name:
            return replace(_open_path(Path(name).expanduser().resolve(), stored), stored=stored)
        require(
            name.split("://")[0] in SCHEMES, f"{name}: an address starts with one of {SCHEMES}."
        )
        from macs_core.volumes.stores import open_store

        return open_store(name)


def _open_path(path: Path, stored: bool) -> Volume:
    file = next(p for p in (path, *path.parents) if p.exists())
    suffix = file.suffix.lower()
    if file.is_file() and suffix in HDF5_SUFFIXES:
        from macs_core.volumes.hdf5 import open_hdf5

        return open_hdf5(file, "/".join(path.relative_to(file).parts))
    zipped = file.is_file() and suffix == ".zip"
    require(file == path or zipped, f"{path} does not exist.")
    if zipped or is_store(path):
        from macs_core.volumes.stores import open_store

        return open_store(path.as_posix())
    if path.is_dir():
        return open_folder(path, stored)
    if suffix in MRC_SUFFIXES:
        from macs_core.volumes.mrc import open_mrc

        return open_mrc(path)
    if suffix in IMAGE_SUFFIXES:
        return open_image(path, stored)
    known = ", ".join(IMAGE_SUFFIXES + HDF5_SUFFIXES + MRC_SUFFIXES)
    raise MacsError(f"{path} is not a kind of file that macs-deploy reads: {known}.")


def _by_name(volume: Volume) -> tuple[Any, ...]:
    """Pickling sends only its name. The other process opens it, and checks that it is the same."""
    if volume.format == "array":
        raise BadVolume(
            "Workers open the volume and mask themselves, so a cluster needs paths, not arrays."
        )
    return _reopen, (volume.name, volume.stored, volume.quick_identity)


def _reopen(name: str, stored: bool, identity: str) -> Volume:
    volume = open_volume(name, stored=stored)
    require(volume.quick_identity == identity, f"A worker sees another {name}. {SAME_FILES}")
    return volume


copyreg.pickle(Volume, _by_name)
