"""Single images."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageFile, ImageMode

from macs_core.box import Box
from macs_core.errors import MacsError, explained, require
from macs_core.types import Array
from macs_core.volumes.spacing import spacing_of
from macs_core.volumes.tiff import open_tiff
from macs_core.volumes.volume import Volume, decoded, identify_files

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".jp2", ".webp")


def open_image(path: Path, stored: bool = False) -> Volume:
    with explained(f"Cannot read {path}"):
        require(path.stat().st_size, f"{path} is empty: it has 0 bytes.")
        return (open_tiff if path.suffix.lower() in TIFF_SUFFIXES else _open_picture)(path, stored)


def _open_with_pillow(path: Path) -> ImageFile.ImageFile:
    """Not by `Image.open`, whose size limit is too low for sections and can only be raised for the
    whole process. `Volume` has a limit of its own."""
    Image.init()
    with path.open("rb") as file:
        start = file.read(16)
    for kind in "PNG", "JPEG", "BMP", "PPM", "JPEG2000", "WEBP", "TIFF":
        reader, accepts = Image.OPEN.get(kind, (None, None))
        if reader and accepts and accepts(start) is True:
            return reader(path, None)  # type: ignore[arg-type]
    raise MacsError(f"{path} is not an image of a kind that macs-deploy reads.")


def _open_picture(path: Path, stored: bool) -> Volume:
    with _open_with_pillow(path) as image:
        shape, mode, kind = (1, image.height, image.width), image.mode, str(image.format)
        require(getattr(image, "n_frames", 1) == 1, f"{path} is an animation. Save it as TIFF.")
        # Pillow would drop the lower eight bits of these.
        deep_colour = kind == "PNG" and mode[:3] == "RGB" and ";16" in str(image.tile[0].args)
        spacing = spacing_of(
            [1 / dots if dots else 0 for dots in image.info.get("dpi", ())[::-1]], "inch"
        )
    token, converted = object(), ("CMYK",) if stored else ("P", "PA", "CMYK")

    def decode() -> Array:
        if deep_colour:
            return imagecodecs.png_decode(path.read_bytes())
        with _open_with_pillow(path) as image:
            return np.asarray(image.convert("RGBA") if mode in converted else image)

    def fetch(box: Box) -> Array:
        return decoded(token, decode)[None][box.slices]

    dtype = np.dtype("u2" if deep_colour else ImageMode.getmode(mode).typestr)
    return Volume(
        str(path), kind, shape, dtype, shape, fetch, lambda: identify_files([path]), spacing
    )
