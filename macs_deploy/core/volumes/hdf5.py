"""HDF5, as `file.h5` or `file.h5/path/inside`."""

import json
from pathlib import Path
from typing import Any

import h5py

from macs_deploy.core.errors import require
from macs_deploy.core.volumes.arrays import array_volume
from macs_deploy.core.volumes.containers import choose_array
from macs_deploy.core.volumes.spacing import from_attributes
from macs_deploy.core.volumes.volume import Volume, identify_files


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
    return array_volume(
        dataset,
        f"{path}{dataset.name}",
        f"HDF5 ({dataset.compression or 'uncompressed'})",
        lambda: identify_files([path]) + dataset.name,
        axes=_axes(dataset),
        chunks=dataset.chunks,
        spacing_nm=from_attributes(dataset.attrs),
    )


def _axes(dataset: Any) -> str:
    if "axistags" in dataset.attrs:  # ilastik
        return "".join(axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"])
    return "".join(dimension.label[:1] for dimension in dataset.dims).lower()
