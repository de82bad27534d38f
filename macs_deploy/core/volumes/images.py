"""Single images, and folders with one image per section."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageMode

from macs_deploy.core.box import Box
from macs_deploy.core.errors import explained, require
from macs_deploy.core.types import Array
from macs_deploy.core.volumes.tiff import open_tiff
from macs_deploy.core.volumes.volume import Volume, by_section, decoded, identify_files

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".jp2", ".webp")

# Sections are often larger than Pillow's limit; `Volume` has its own.
Image.MAX_IMAGE_PIXELS = None


def open_image(path: Path) -> Volume:
    with explained(f"Cannot read {path}"):
        require(path.stat().st_size, f"{path} is empty: it has 0 bytes.")
        return open_tiff(path) if path.suffix.lower() in TIFF_SUFFIXES else _open_picture(path)


def _open_picture(path: Path) -> Volume:
    with Image.open(path) as image:
        shape, mode, kind = (1, image.height, image.width), image.mode, str(image.format)
        require(getattr(image, "n_frames", 1) == 1, f"{path} is an animation. Save it as TIFF.")
        # Pillow would drop the lower eight bits of these.
        deep_colour = kind == "PNG" and mode[:3] == "RGB" and ";16" in str(image.tile[0].args)
    token = object()

    def decode() -> Array:
        if deep_colour:
            return imagecodecs.png_decode(path.read_bytes())
        with Image.open(path) as image:
            return np.asarray(image.convert("RGBA") if mode in ("P", "PA", "CMYK") else image)

    def fetch(box: Box) -> Array:
        return decoded(token, decode)[None][box.slices]

    dtype = np.dtype("u2" if deep_colour else ImageMode.getmode(mode).typestr)
    return Volume(str(path), kind, shape, dtype, shape, fetch, lambda: identify_files([path]))


def image_files(folder: Path) -> list[Path]:
    """In natural order, so that 2.png comes before 10.png; without hidden and stray files."""
    paths = [p for p in folder.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and p.name[0] != "."]
    return sorted(filter(Path.is_file, paths), key=lambda path: (_numbers(path), path.name))


def _numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.stem)]


def _sections(folder: Path, paths: list[Path]) -> list[Path]:
    """The one evenly numbered series among `paths`."""
    series = Counter(re.sub(r"\d+", "#", path.stem) for path in paths)
    numbered = [pattern for pattern in series if "#" in pattern]
    if not numbered:
        return paths
    require(
        len(numbered) == 1,
        f"{folder} holds more than one series of images: {', '.join(numbered[:3])}. "
        "Give each series a folder of its own.",
    )
    paths = [path for path in paths if _numbers(path)]
    varying = [c for c in zip(*map(_numbers, paths), strict=True) if len(set(c)) > 1]
    require(
        len(varying) <= 1,
        f"The names in {folder} differ in several numbers, as in {paths[0].name} and "
        f"{paths[-1].name}, so they may be tiles. Stitch tiles, and give each section one number.",
    )
    numbers = varying[0] if varying else (0,) * len(paths)
    steps = [b - a for a, b in pairwise(numbers)]
    for (a, b), step in zip(pairwise(paths), steps, strict=True):
        require(step, f"{a} and {b.name} are both the same section. Remove one.")
        require(
            step == min(steps),
            f"{folder} has a gap between {a.name} and {b.name}, which would shift every later "
            "section. Put a blank image in the place of each lost section, or renumber the files.",
        )
    return paths


def open_folder(folder: Path) -> Volume:
    found = image_files(folder)
    require(found, f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}) and is no Zarr or N5.")
    paths = _sections(folder, found)
    sections = [open_image(path) for path in paths]
    first = sections[0]
    if len(found) == 1:
        return replace(first, name=str(folder))
    for section in sections:
        require(
            section.shape[0] == 1, f"{section.name} is a stack, not one section. Name it itself."
        )
        require(
            (section.shape, section.dtype) == (first.shape, first.dtype),
            f"{section.name} is {section.shape[1:]} {section.dtype}, but {first.name} is "
            f"{first.shape[1:]} {first.dtype}. The sections of a volume must be alike.",
        )
    skipped = sorted(path.name for path in set(found) - set(paths))
    notes = [f"Left out, as they have no section number: {', '.join(skipped)}."] if skipped else []

    def read(z: int, box: Box) -> Array:
        with explained(f"Cannot read {paths[z]}"):
            data: Array = sections[z].fetch(box.section(0))[0]
        return data

    return replace(
        first,
        name=str(folder),
        format=f"folder of {first.format}",
        shape=(len(sections), *first.shape[1:]),
        fetch=by_section(read),
        identify=lambda: identify_files(paths),
        notes=first.notes + notes,
    )
