"""What our pages share. Each is one file, with no scripts and nothing fetched from elsewhere."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from macs_core.box import ceil_div
from macs_core.preprocessing.viewpoint import describe_resampling
from macs_core.types import Array, Bytes

CARD_PX = 256


def render(template: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["short"] = lambda name: "/".join(
        name.split("/")[-2 if ".h" in name else -1 :]
    )
    environment.filters["resampled"] = describe_resampling
    # A file's name need not be valid UTF-8.
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def thinned(image: Array) -> Array:
    """Every so many pixels, to fit a card."""
    step = ceil_div(max(image.shape[:2]), CARD_PX)
    return image[::step, ::step]


def overlay(classes: Array, colours: Sequence[Sequence[int]]) -> str:
    """A picture in which each class has its red, green, blue and opacity."""
    image = Image.fromarray(classes)
    image.putpalette([part for colour in colours for part in colour[:3]])
    opacities = bytes(colour[3] for colour in colours)
    return data_address(image, "PNG", transparency=opacities, compress_level=2)


def coloured(grey: Bytes, ids: Array) -> Image.Image:
    """Each id has a colour of its own, which is the same in every section."""
    hue = (ids.astype(np.float64) * 0.618034 % 1 * 255).astype(np.uint8)
    edge = (np.diff(ids, axis=0, append=ids[-1:]) != 0) | (
        np.diff(ids, axis=1, append=ids[:, -1:]) != 0
    )
    saturation = np.where(ids > 0, 90 + ids % 3 * 35, 0).astype(np.uint8)
    value = np.where(edge, 20, 60 + grey * 0.76).astype(np.uint8)
    return Image.merge("HSV", list(map(Image.fromarray, (hue, saturation, value)))).convert("RGB")


def data_address(image: Image.Image, format: str, **options: object) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
