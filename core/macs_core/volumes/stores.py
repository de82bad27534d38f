"""Zarr, OME-Zarr, N5 and Neuroglancer precomputed, on disk or by http, s3 and gs address."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from macs_core.box import Box
from macs_core.errors import require
from macs_core.types import Array, Triple
from macs_core.volumes.arrays import array_volume, resolve_axes
from macs_core.volumes.chunks import PRECOMPUTED, open_pixels
from macs_core.volumes.containers import choose_array
from macs_core.volumes.kvstore import Files, Json, files_below, is_forbidden, is_remote, zip_around
from macs_core.volumes.spacing import from_attributes, nanometres, spacing_of
from macs_core.volumes.volume import Spacing, Volume, from_chunks, identify_files

FORMATS = {"zarr": "Zarr v2", "zarr3": "Zarr v3", "n5": "N5", PRECOMPUTED: "precomputed"}
SAMPLED_PLACES = 16


def open_store(address: str) -> Volume:
    files = Files(address := address.rstrip("/"))
    driver, attributes = _describe(files)
    if driver:
        # One level of a pyramid, named directly: its axes and pixel size are in the group above.
        parent, _, level = address.rpartition("/")
        in_group = not is_remote(address) or ".zarr" in parent or ".n5" in parent
        return _open_array(address, parent if in_group and driver != PRECOMPUTED else None, level)
    if multiscales := attributes.get("ome", attributes).get("multiscales"):
        level = multiscales[0]["datasets"][0]["path"]
        return _open_array(f"{address}/{level}", address, level)
    require(
        attributes or not files.forbidden,
        f"The server denies access to {address}. Check the address, and your credentials.",
    )
    require(
        not is_remote(address), f"{address} is no array or OME-Zarr image. Give the address of one."
    )
    return open_store(f"{address}/{choose_array(address, list(_members(files)))}")


def _members(group: Files) -> Iterator[str]:
    for name in group.folders():
        driver, attributes = _describe(child := Files(f"{group.address}/{name}"))
        if driver or "multiscales" in attributes.get("ome", attributes):
            if not (name[0] == "s" and name[1:].isdigit() and name != "s0"):
                yield name  # s1, s2, … are smaller copies of s0.
        else:
            yield from (f"{name}/{inside}" for inside in _members(child))


def _open_array(address: str, group_address: str | None, level: str) -> Volume:
    driver, attributes = _describe(files := Files(address))
    require(driver, f"{address} is missing, or is no array.")
    group = _describe(Files(group_address))[1] if group_address else {}
    ome = _ome_level(group, level) if driver != "n5" else None
    pixels = open_pixels(files, str(driver), attributes)
    labels = attributes.get("_ARRAY_DIMENSIONS") or pixels.labels
    order = slice(None, None, -1 if driver in ("n5", PRECOMPUTED) else 1)
    axes, spacing, (z, y, x) = ome or (
        _letters(labels[order]),
        from_attributes(attributes, group, level, x_first=driver == "n5"),
        (0, 0, 0),
    )
    if driver == PRECOMPUTED:
        _, z, y, x = pixels.origin
        spacing = spacing_of(attributes["scales"][0]["resolution"][::-1], "nm")

    def identify() -> str:
        # Opened again, so that nothing comes from a cache. A server cannot always be listed, and a
        # worker should not have to list a disk, so a sample of the pixels stands for them all.
        now = _open_array(address, group_address, level)
        places = np.random.default_rng(0).integers(now.shape, size=(SAMPLED_PLACES, 3))
        boxes = (Box.at(tuple(place), (1, 32, 32)) & now.box for place in places)
        sample = [zlib.crc32(now.read_channels(box).tobytes()) for box in boxes]
        return json.dumps([address, now.shape, now.spacing_nm, now.offset, now.notes, sample])

    def identify_chunks() -> str:
        if is_remote(address):
            return ""
        archive = zip_around(address)
        return identify_files([archive] if archive else files_below(address))

    kind = ("OME-" if ome else "") + FORMATS[str(driver)]
    as_volume = partial(array_volume, name=address, format=kind, identify=identify, axes=axes)
    volume = as_volume(pixels.array, chunks=pixels.chunks, spacing_nm=spacing, offset=(z, y, x))
    if pixels.one_chunk is not None:
        volume = _by_chunk(volume, as_volume(pixels.one_chunk), pixels.one_chunk is pixels.array)
    if not ome and driver != PRECOMPUTED:
        shape = pixels.array.shape
        letters = zip(resolve_axes(axes, shape)[order], shape[order], strict=True)
        for i, (label, (letter, length)) in enumerate(zip(labels, letters, strict=True)):
            stacked = "z" if length == volume.shape[0] > 1 else ""
            volume.stored_axes[label or f"d{i}"] = letter if letter in "yx" else stacked
    return replace(volume, identify_chunks=identify_chunks)


def _by_chunk(volume: Volume, one_chunk: Volume, always: bool) -> Volume:
    """Reads chunk by chunk: always, or only where a server has forbidden a part of the box."""
    pieces = from_chunks(
        volume.chunks, lambda at: one_chunk.fetch(Box.at(at, volume.chunks) & volume.box)
    )

    def fetch(box: Box) -> Array:
        try:
            return volume.fetch(box)
        except ValueError as error:
            if not is_forbidden(error):
                raise
        return pieces(box)

    return replace(volume, fetch=pieces if always else fetch)


def _describe(files: Files) -> tuple[str | None, Json]:
    """The driver of the array that these files hold (None for a group), and its attributes."""
    if v3 := files.read_json("zarr.json"):
        return "zarr3" if v3["node_type"] == "array" else None, v3.get("attributes", {})
    if files.read_json(".zarray"):
        return "zarr", files.read_json(".zattrs")
    if n5 := files.read_json("attributes.json"):
        return "n5" if "dimensions" in n5 else None, n5
    if v2 := files.read_json(".zattrs"):
        return None, v2
    # A folder may hold some other file of this name.
    info = files.read_json("info") if (files.read("info") or b"").lstrip()[:1] == b"{" else {}
    return PRECOMPUTED if "scales" in info else None, info


def _letters(names: Sequence[str]) -> str:
    return "".join(name[:1] or "?" for name in names).lower()


def _ome_level(group: Json, level: str) -> tuple[str, Spacing, Triple] | None:
    for image in group.get("ome", group).get("multiscales", [])[:1]:
        # COSEM's own pyramids have a `transform`, which `from_attributes` reads.
        for dataset in (
            d for d in image["datasets"] if d["path"] == level and "transform" not in d
        ):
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
