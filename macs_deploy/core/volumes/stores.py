"""Zarr, OME-Zarr, N5 and Neuroglancer precomputed, on disk or by http, s3 and gs address."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require
from macs_deploy.core.threads import usable_cores
from macs_deploy.core.types import Triple
from macs_deploy.core.volumes.arrays import array_volume, resolve_axes
from macs_deploy.core.volumes.containers import choose_array
from macs_deploy.core.volumes.spacing import from_attributes, nanometres, spacing_of
from macs_deploy.core.volumes.volume import CACHE_BYTES, Spacing, Volume, identify_files

Json = dict[str, Any]
PRECOMPUTED = "neuroglancer_precomputed"
FORMATS = {"zarr": "Zarr v2", "zarr3": "Zarr v3", "n5": "N5", PRECOMPUTED: "precomputed"}

# By default tensorstore retries an unreachable server for a quarter of an hour.
_RETRIES = {"max_retries": 5, "initial_delay": "0.1s", "max_delay": "2s"}
_CONTEXT = ts.Context(
    {f"{name}_request_retries": _RETRIES for name in ("http", "s3", "gcs")}
    | {"cache_pool": {"total_bytes_limit": CACHE_BYTES}}
)


def open_store(address: str) -> Volume:
    address = address.rstrip("/")
    driver, attributes = _describe(address)
    if driver is None:
        return _open_group(address, attributes)
    # One level of an OME-Zarr, named directly: its axes and pixel size are in the group above.
    parent, _, level = address.rpartition("/")
    in_group = driver.startswith("zarr") and ("://" not in address or ".zarr" in parent)
    return _open_array(address, _ome_level(_describe(parent)[1], level) if in_group else None)


def _open_group(address: str, attributes: Json) -> Volume:
    if multiscales := attributes.get("ome", attributes).get("multiscales"):
        level = multiscales[0]["datasets"][0]["path"]
        return _open_array(f"{address}/{level}", _ome_level(attributes, level))
    remote = "://" in address
    require(not remote, f"{address} is no array or OME-Zarr image. Give the address of one.")
    inside = choose_array(address, sorted(_members(Path(address))))
    return open_store(f"{address}/{inside}")


def _members(group: Path) -> Iterator[str]:
    for child in filter(Path.is_dir, group.iterdir()):
        driver, attributes = _describe(str(child))
        if driver or "multiscales" in attributes.get("ome", attributes):
            if not (child.name[0] == "s" and child.name[1:].isdigit() and child.name != "s0"):
                yield child.name  # s1, s2, … are smaller copies of s0.
        else:
            yield from (f"{child.name}/{name}" for name in _members(child))


def _open_array(address: str, ome: tuple[str, Spacing, Triple] | None) -> Volume:
    driver, attributes = _describe(address)
    require(driver, f"{address} is missing, or is no array.")
    spec: Json = {"driver": driver, "kvstore": _kvstore(address), "recheck_cached_data": False}
    # One pool bounds the memory of all volumes together. With a resource of its own, a volume
    # that is opened again has a cache of its own, and sees no chunk from before it changed.
    spec["context"] = {"data_copy_concurrency": {"limit": usable_cores()}}
    array = ts.open(spec, read=True, context=_CONTEXT).result()
    labels = attributes.get("_ARRAY_DIMENSIONS") or array.domain.labels
    order = slice(None, None, -1 if driver in ("n5", PRECOMPUTED) else 1)
    if order.step == -1:
        array = array.T
    axes = _letters(labels[order])
    axes, spacing, (z, y, x) = ome or (
        axes,
        from_attributes(attributes, x_first=driver == "n5"),
        (0, 0, 0),
    )
    if driver == PRECOMPUTED:
        _, z, y, x = array.origin
        spacing = spacing_of(attributes["scales"][0]["resolution"][::-1], "nm")

    def identify() -> str:
        if "://" not in address:
            return identify_files(Path(top, f) for top, _, files in os.walk(address) for f in files)
        # A server cannot always be listed, so a sample of the pixels stands for all of them.
        places = np.random.default_rng(0).integers(volume.shape, size=(16, 3))
        boxes = (Box.at(tuple(place), (1, 32, 32)) & volume.box for place in places)
        return f"{address}{[zlib.crc32(volume.read(box).tobytes()) for box in boxes]}"

    volume = array_volume(
        array.translate_to[0],
        address,
        ("OME-" if ome else "") + FORMATS[str(driver)],
        identify,
        axes=axes,
        chunks=[n or 1 for n in array.chunk_layout.read_chunk.shape or ()],
        spacing_nm=spacing,
        offset=(z, y, x),
    )
    if not ome and driver != PRECOMPUTED:
        letters = zip(resolve_axes(axes, array.shape)[order], array.shape[order], strict=True)
        for i, (label, (letter, length)) in enumerate(zip(labels, letters, strict=True)):
            stacked = "z" if length == volume.shape[0] > 1 else ""
            volume.stored_axes[label or f"d{i}"] = letter if letter in "yx" else stacked
    return volume


def _kvstore(address: str) -> str | Json:
    return f"{address}/" if "://" in address else {"driver": "file", "path": f"{address}/"}


def _describe(address: str) -> tuple[str | None, Json]:
    """The driver of the array at `address` (None for a group), and its attributes."""
    store = ts.KvStore.open(_kvstore(address), context=_CONTEXT).result()

    def read(name: str) -> Json:
        result = store.read(name).result()
        return dict(json.loads(result.value)) if result.state == "value" else {}

    if v3 := read("zarr.json"):
        return "zarr3" if v3["node_type"] == "array" else None, v3.get("attributes", {})
    if read(".zarray"):
        return "zarr", read(".zattrs")
    if n5 := read("attributes.json"):
        return "n5" if "dimensions" in n5 else None, n5
    if v2 := read(".zattrs"):
        return None, v2
    info = read("info") if "://" in address or Path(address, "info").is_file() else {}
    return PRECOMPUTED if info else None, info


def _letters(names: Sequence[str]) -> str:
    return "".join(name[:1] or "?" for name in names).lower()


def _ome_level(group: Json, level: str) -> tuple[str, Spacing, Triple] | None:
    for image in group.get("ome", group).get("multiscales", [])[:1]:
        for dataset in (d for d in image["datasets"] if d["path"] == level):
            axes = [a if isinstance(a, dict) else {"name": a} for a in image.get("axes", "tczyx")]
            scale, shift = np.ones(len(axes)), np.zeros(len(axes))
            for owner in (dataset, image):
                for transform in owner.get("coordinateTransformations", []):
                    scale *= transform.get("scale", 1)
                    shift = shift * transform.get("scale", 1) + transform.get("translation", 0)
            letters = _letters([axis["name"] for axis in axes])
            sizes = {
                k: nanometres(s, a.get("unit"))
                for k, s, a in zip(letters, scale, axes, strict=True)
            }
            z, y, x = (
                round((shift / scale)[letters.index(k)]) if k in letters else 0 for k in "zyx"
            )
            return letters, (sizes.get("z"), sizes.get("y"), sizes.get("x")), (z, y, x)
    return None
