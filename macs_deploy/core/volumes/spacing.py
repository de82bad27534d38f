"""Pixel sizes from metadata."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from macs_deploy.core.errors import require
from macs_deploy.core.volumes.volume import UNKNOWN, Spacing, Volume

PLAUSIBLE_NM = (0.25, 100.0)
_UNITS = {
    0.1: ("å", "a", "angstrom"),
    1.0: ("nm", "nanometer", "nanometers", "nanometre"),
    1e3: ("um", "µm", "μm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"),
    1e6: ("mm", "millimeter"),
    1e7: ("cm", "centimeter"),
    2.54e7: ("inch",),
    1e9: ("m", "meter"),
}
_NANOMETRES = {name: factor for factor, names in _UNITS.items() for name in names}


def nanometres(value: Any, unit: object) -> float | None:
    factor = _NANOMETRES.get(str(unit).lower())
    return float(f"{float(value) * factor:.6g}") if factor and value else None


def spacing_of(values: Sequence[Any], unit: object) -> Spacing:
    """From sizes that end with y and x."""
    z, y, x = (nanometres(value, unit) for value in [None, None, *values][-3:])
    return z, y, x


def from_attributes(attributes: Mapping[str, Any], *, x_first: bool = False) -> Spacing:
    """The conventions of CREMI, funlib, ilastik and the N5 viewers."""
    order = slice(None, None, -1 if x_first else 1)
    if isinstance(n5 := attributes.get("pixelResolution"), Mapping):
        return spacing_of(n5["dimensions"][order], n5.get("unit"))
    units = attributes.get("units")
    stated = units[-1] if isinstance(units, list) else "nm"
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
