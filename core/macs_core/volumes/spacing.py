"""Pixel sizes from metadata."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from macs_core.errors import require
from macs_core.volumes.volume import UNKNOWN, Spacing, Volume

PLAUSIBLE_NM = (0.25, 100.0)
"""Wider than any EM of tissue, and far below the sizes that screens and printers imply."""
_UNITS = {
    1e-3: "pm picometer",
    0.1: "å a angstrom",
    1.0: "nm nanometer nanometers nanometre nanometres",
    1e3: "um µm μm \\u00b5m micron microns micrometer micrometers micrometre",
    1e6: "mm millimeter",
    1e7: "cm centimeter",
    2.54e7: "inch",
    1e9: "m meter",
}
_NANOMETRES = {name: factor for factor, names in _UNITS.items() for name in names.split()}


def nanometres(value: Any, unit: object) -> float | None:
    factor = _NANOMETRES.get(str(unit).lower())
    return float(f"{float(value) * factor:.6g}") if factor and value else None


def spacing_of(values: Sequence[Any], unit: object) -> Spacing:
    """From sizes that end with y and x."""
    z, y, x = (nanometres(value, unit) for value in [None, None, None, *values][-3:])
    return z, y, x


def from_attributes(
    attributes: Mapping[str, Any], group: Mapping[str, Any], name: str, *, x_first: bool = False
) -> Spacing:
    """Of the array `name`, from its own attributes or else from those of the group above it.

    These are the conventions of CREMI, funlib, ilastik, Paintera, COSEM and the N5 viewers.
    """
    order = slice(None, None, -1 if x_first else 1)
    levels = (d for image in group.get("multiscales", []) for d in image.get("datasets", []))
    for owner in attributes, *(level for level in levels if level.get("path") == name):
        if isinstance(cosem := owner.get("transform"), Mapping) and "scale" in cosem:
            sizes = map(nanometres, cosem["scale"], cosem.get("units", repeat("nm")))
            by_axis = dict(zip(cosem.get("axes", "zyx"), sizes, strict=False))
            return by_axis.get("z"), by_axis.get("y"), by_axis.get("x")

    # `resolution` and `voxel_size` on an array are its own. All else is that of the finest level.
    own = _stated(attributes, order)
    if own != UNKNOWN and "pixelResolution" not in attributes:
        return own
    factors = attributes.get("downsamplingFactors")
    if factors is None and (level := re.fullmatch(r"s([1-9][0-9]*)", name)):
        listed = group.get("scales") or group.get("downsamplingFactors") or []
        if len(listed) <= int(level[1]):
            return own
        factors = listed[int(level[1])]
    finest = _stated(group, order) if own == UNKNOWN else own
    steps = [1, 1, 1, *list(() if factors is None else factors)[order]][-3:]
    z, y, x = (size and size * float(step) for size, step in zip(finest, steps, strict=True))
    return z, y, x


def _stated(attributes: Mapping[str, Any], order: slice) -> Spacing:
    if isinstance(n5 := attributes.get("pixelResolution"), Mapping):
        return spacing_of(n5["dimensions"][order], n5.get("unit"))
    units = np.ravel(attributes.get("units", attributes.get("unit", "nm"))).astype(str)[order]
    stated = units[-1] if len(units) else "nm"
    names = {"resolution": stated, "voxel_size": stated, "pixelResolution": "nm"}
    for name, unit in (names | {"element_size_um": "um"}).items():
        values: Any = attributes.get(name)
        if isinstance(values, list) or getattr(values, "ndim", 0) == 1:
            return spacing_of(list(values)[order], unit)
    return UNKNOWN


def pixel_size_nm(volume: Volume, given: float | None = None) -> float | None:
    """The size to work with. Placeholders, such as 72 dpi or exactly 1 nm, count as unknown."""
    if given is not None:
        require(0 < given < math.inf, f"--pixel-size is {given}, but must be positive, in nm.")
        return given
    _, y, x = volume.spacing_nm
    if not x or x == 1 or not PLAUSIBLE_NM[0] <= x <= PLAUSIBLE_NM[1]:
        return None
    require(
        not y or 0.8 <= x / y <= 1.25,
        f"{volume.name} has pixels of {y} × {x} nm in y and x, which are not square. "
        "If its axes are in another order, save it as z, y, x; to use it as it is, "
        "give --pixel-size.",
    )
    return x
