"""The pixel size of a TIFF, wherever its writer keeps it."""

import re
from typing import Any
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPage

from macs_core.volumes.spacing import nanometres, spacing_of
from macs_core.volumes.volume import Spacing

RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
FIBICS_TAG = 51023


def tiff_spacing(tiff: TiffFile, page: TiffPage) -> Spacing:
    """A microscope's own tag comes before the resolution tags, which it leaves at a screen's."""
    if tiff.ome_metadata:
        return _ome(tiff.ome_metadata)
    imagej: dict[str, Any] = tiff.imagej_metadata or {}
    if not imagej.get("unit") and (size := _microscope(tiff, page)):
        return size
    unit = imagej.get("unit") or RESOLUTION_UNITS.get(page.resolutionunit)
    x, y = (1 / dots if dots else None for dots in page.resolution)
    return (
        nanometres(imagej.get("spacing"), imagej.get("zunit", unit)),
        nanometres(y, imagej.get("yunit", unit)),
        nanometres(x, unit),
    )


def _ome(xml: str) -> Spacing:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    sizes = {} if pixels is None else pixels.attrib
    z, y, x = (
        nanometres(sizes.get(f"PhysicalSize{a}"), sizes.get(f"PhysicalSize{a}Unit", "um"))
        for a in "ZYX"
    )
    return z, y, x


def _microscope(tiff: TiffFile, page: TiffPage) -> Spacing | None:
    thermo_fisher = (tiff.fei_metadata or {}).get("Scan", {})
    if "PixelWidth" in thermo_fisher:
        return spacing_of([thermo_fisher.get("PixelHeight"), thermo_fisher["PixelWidth"]], "m")
    # Zeiss also writes `ap_pixel_size`, which is that of the screen's image and not the file's.
    if zeiss := (tiff.sem_metadata or {}).get("ap_image_pixel_size"):
        _, size, unit = zeiss
        return spacing_of([size, size], unit)
    atlas = re.search(r"<Ux>([0-9.eE+-]+)</Ux>", str(page.tags.valueof(FIBICS_TAG, "")))
    return spacing_of([abs(float(atlas[1]))] * 2, "um") if atlas else None
