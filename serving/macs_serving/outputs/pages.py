"""What our pages share. Each is one file, with no scripts and nothing fetched from elsewhere."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from macs_core.box import ceil_div
from macs_core.preprocessing.viewpoint import describe_resampling
from macs_core.types import Array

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


def data_address(image: Image.Image, format: str, **options: object) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
