"""The many ways in which people save a correction. Each takes the true mask and the proposal."""

from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

RED, GREEN = (255, 0, 0), (0, 200, 0)


def painted_part(shape, rng):
    """All of the patch, or the part on one side of a straight line."""
    if rng.random() < 0.4:
        return np.ones(shape, bool)
    y, x = np.indices(shape)
    angle = rng.uniform(0, 2 * np.pi)
    along = y * np.sin(angle) + x * np.cos(angle)
    return along < np.quantile(along, rng.uniform(0.35, 0.8))


def mask(truth, part, grey=128):
    return np.where(part, truth * 255, grey).astype("u1")


def coloured(base, *strokes):
    image = np.dstack([base] * 3).astype("u1")
    for where, colour in strokes:
        image[where] = colour
    return image


def jittered(values, rng, amount):
    return (values + rng.integers(-amount, amount + 1, values.shape)).clip(0, 255).astype("u1")


def neurons(truth, part, first=3):
    cells = ndimage.label(~truth)[0]
    return np.where(part & (cells > 0), cells + first, 0).astype("u2")


def with_a_stray_pixel(values, value):
    values[5, 5] = value
    return values


def png(path, values, palette=None):
    if values.ndim == 3 and values.dtype == "u2":
        Path(f"{path}.png").write_bytes(imagecodecs.png_encode(values))
        return
    image = Image.fromarray(values)
    if palette:
        image.putpalette(palette)
    image.save(f"{path}.png")


def tiff(path, values, **options):
    tifffile.imwrite(f"{path}.tif", values, **options)


def jpeg(path, values, quality):
    Image.fromarray(values).save(f"{path}.jpg", quality=int(quality))


def quantised(path, values):
    Image.fromarray(values).convert("RGB").quantize(32).save(f"{path}.png")


def blurred(values, sigma):
    return ndimage.gaussian_filter(values, sigma)


def alpha(where, colour):
    return np.dstack([coloured(where * 0, (where | True, colour)), where * np.uint8(255)])


def paint(truth, part):
    return (np.where(truth, 1, 2) * part).astype("u1")


def random_lut(rng):
    return {"photometric": "palette", "colormap": rng.integers(0, 65536, (3, 256)).astype("u2")}


# f is the path, t the truth, k the painted part, p the proposal, g the image and r a generator.
USUAL = {
    "mask": lambda f, t, k, p, g, r: tiff(f, mask(t, k)),
    "a pixel of 254": lambda f, t, k, p, g, r: png(f, with_a_stray_pixel(mask(t, k), 254)),
    "grey 127": lambda f, t, k, p, g, r: png(f, mask(t, k, 127)),
    "any grey": lambda f, t, k, p, g, r: png(f, mask(t, k, r.integers(60, 200))),
    "jitter": lambda f, t, k, p, g, r: png(f, jittered(mask(t, k), r, r.integers(1, 9))),
    "off white": lambda f, t, k, p, g, r: png(f, mask(t, k).clip(3, 250)),
    "16 bits": lambda f, t, k, p, g, r: png(f, mask(t, k).astype("u2") * 257),
    "16-bit colour": lambda f, t, k, p, g, r: png(f, coloured(mask(t, k)).astype("u2") * 257),
    "float": lambda f, t, k, p, g, r: tiff(f, mask(t, k).astype("f4") / 255),
    "nan": lambda f, t, k, p, g, r: tiff(f, np.where(k, t, np.nan).astype("f4")),
    "one bit": lambda f, t, k, p, g, r: png(f, t),
    "black membranes": lambda f, t, k, p, g, r: png(f, mask(~t, k)),
    "black membranes, 0 and 1": lambda f, t, k, p, g, r: tiff(f, (~t).astype("u1")),
    "inverting lut": lambda f, t, k, p, g, r: tiff(f, mask(t, k), photometric="miniswhite"),
    "coloured lut": lambda f, t, k, p, g, r: tiff(f, mask(t, k), **random_lut(r)),
    "soft edges": lambda f, t, k, p, g, r: png(f, blurred(mask(t, k), r.uniform(0.4, 1))),
    "soft black": lambda f, t, k, p, g, r: png(f, blurred(mask(~t, k), r.uniform(0.4, 1))),
    "jpeg": lambda f, t, k, p, g, r: jpeg(f, mask(t, k), r.integers(50, 100)),
    "black jpeg": lambda f, t, k, p, g, r: jpeg(f, coloured(mask(~t, k)), r.integers(50, 100)),
    "grey as rgb": lambda f, t, k, p, g, r: png(f, coloured(mask(t, k))),
    "1 and 2": lambda f, t, k, p, g, r: tiff(f, paint(t, k).astype("u4")),
    "palette": lambda f, t, k, p, g, r: png(f, paint(t, k), [0, 0, 0, *RED, *GREEN]),
    "strokes of 1": lambda f, t, k, p, g, r: tiff(f, (t & k).astype("u1")),
    "additions as 1": lambda f, t, k, p, g, r: png(f, np.where(t & ~p, 1, t * 255).astype("u1")),
    "additions in red": lambda f, t, k, p, g, r: png(f, coloured(t * 255, (t & ~p, RED))),
    "red and green": lambda f, t, k, p, g, r: png(
        f, coloured(t * 0, (t & k, RED), (~t & k, GREEN))
    ),
    "red on white": lambda f, t, k, p, g, r: png(f, coloured(t * 0 + 255, (t & k, RED))),
    "red on the image": lambda f, t, k, p, g, r: png(f, coloured(g, (t & k, RED))),
    "red layer": lambda f, t, k, p, g, r: png(f, alpha(t & k, RED)),
    "black layer": lambda f, t, k, p, g, r: png(f, alpha(t & k, (0, 0, 0))),
    "mask with holes": lambda f, t, k, p, g, r: png(
        f, np.dstack([mask(t, k, 0), k * np.uint8(255)])
    ),
}
UNUSUAL = {
    "2 and 1": lambda f, t, k, p, g, r: tiff(f, paint(~t, k)),
    "2 to ignore": lambda f, t, k, p, g, r: tiff(f, np.where(k, t, 2).astype("u1")),
    "255 to ignore": lambda f, t, k, p, g, r: tiff(f, np.where(k, t, 255).astype("u1")),
    "-1 to ignore": lambda f, t, k, p, g, r: tiff(f, np.where(k, t, -1).astype("i2")),
    "12 bits": lambda f, t, k, p, g, r: tiff(f, mask(t, k).astype("u2") * 16),
    "1 and 2 stretched": lambda f, t, k, p, g, r: png(f, (paint(t, k) * 127.5).astype("u1")),
    "unfinished": lambda f, t, k, p, g, r: png(f, mask(t, k, 0)),
    "unfinished black": lambda f, t, k, p, g, r: png(f, mask(~t, k, 255)),
    "filled cells": lambda f, t, k, p, g, r: png(f, mask(~t, k, 0)),
    "heavy blur": lambda f, t, k, p, g, r: png(f, blurred(mask(t, k), r.uniform(1, 3))),
    "poor jpeg": lambda f, t, k, p, g, r: jpeg(f, blurred(mask(t, k), 0.7), r.integers(10, 50)),
    "red jpeg": lambda f, t, k, p, g, r: jpeg(f, coloured(t * 0, (t & k, RED)), r.integers(60, 99)),
    "quantised": lambda f, t, k, p, g, r: quantised(f, mask(t, k)),
    "soft and quantised": lambda f, t, k, p, g, r: quantised(f, blurred(mask(t, k), 0.7)),
    "struck out in red": lambda f, t, k, p, g, r: png(f, coloured((t | p) * 255, (p & ~t, RED))),
    "neurons": lambda f, t, k, p, g, r: tiff(f, neurons(t, k)),
    "mirrored": lambda f, t, k, p, g, r: png(f, mask(t, k)[::-1]),
    "transposed": lambda f, t, k, p, g, r: png(f, mask(t, k).T),
    "shifted": lambda f, t, k, p, g, r: png(f, np.roll(mask(t, k), r.integers(6, 40), 0)),
    "the image": lambda f, t, k, p, g, r: png(f, g),
    "the image, inverted": lambda f, t, k, p, g, r: jpeg(f, 255 - g, 90),
    "another image": lambda f, t, k, p, g, r: png(f, g[::-1]),
}
