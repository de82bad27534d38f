"""Volumes on which selection can matter: nine parts of one tissue to one of another, and dirt."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image
from scipy import ndimage

from common import PIXEL_NM, domain, write_dataset

MIXES = ["vnc+snemi3d", "isbi2012+fib25", "snemi3d+vnc"]
"""The common tissue, and then the rare one."""
SIDE_PX = 500
ENLARGED = {"fib25": 2}
"""So that both tissues of a volume have about the same pixel size."""


@dataclass
class Volume:
    raw: np.ndarray
    masks: np.ndarray
    artefacts: np.ndarray
    rare: np.ndarray
    """For each section."""


def read(name, split, times=1):
    """A split's images and masks, as stacks."""

    def stack(kind, method):
        images = map(Image.open, sorted((domain(name) / split / kind).glob("*.png")))
        return np.stack([i.resize((times * i.width, times * i.height), method) for i in images])

    return stack("raw", Image.BICUBIC), (stack("membranes", Image.BILINEAR) > 127) * np.uint8(255)


@cache
def columns(name, split):
    """(image or mask, column, section, y, x). A column is one place through all the sections."""
    both = np.array(read(name, split, ENLARGED.get(name, 1)))
    corners = range(0, both.shape[-1] - SIDE_PX + 1, SIDE_PX)
    return np.stack(
        [both[..., y : y + SIDE_PX, x : x + SIDE_PX] for y in corners for x in corners], axis=1
    )


def pure(name) -> Volume:
    raw, masks = read(name, "train")
    return Volume(raw, masks, np.zeros(raw.shape, bool), np.zeros(len(raw), bool))


def mixed(mix, seed) -> Volume:
    """Up to 36 sections of the common tissue, and then the rare one in runs of two sections."""
    common, rare = (columns(name, "train") for name in mix.split("+"))
    rng = np.random.default_rng(seed)
    common = common[:, rng.permutation(common.shape[1])].reshape(2, -1, SIDE_PX, SIDE_PX)
    runs = min(common.shape[1] // 18, 2)
    places = rng.permutation(rare.shape[1])[:runs], rng.integers(rare.shape[2] - 1, size=runs)
    parts = [common[:, : 18 * runs], *(rare[:, c, z : z + 2] for c, z in zip(*places, strict=True))]
    raw, masks = np.concatenate(parts, axis=1)
    return Volume(raw, masks, plant(raw, rng), np.arange(len(raw)) >= 18 * runs)


def volume_of(target, seed) -> Volume:
    return mixed(target, seed) if "+" in target else pure(target)


def tissues(target, split, work):
    """The datasets that a target is scored on, each with its pixel size."""
    if "+" not in target:
        return [(domain(target), PIXEL_NM[target])]
    size, found = PIXEL_NM[target.split("+")[0]], []
    for name in target.split("+"):
        folder = work / "enlarged" / name if name in ENLARGED else domain(name)
        if not (folder / split).exists():
            write_dataset(folder / split, *read(name, split, ENLARGED[name]))
        found.append((folder, size))
    return found


def plant(volume, rng):
    """Folds, cracks, dirt and blur in turn, until they cover 5% of the area."""
    planted, kind = np.zeros(volume.shape, bool), 0
    y, x = np.indices(volume.shape[1:])
    while planted.mean() < 0.05:
        z, cy, cx = rng.integers(volume.shape)
        angle, image = rng.uniform(0, np.pi), volume[z].astype(float)
        along, across = (
            (y - cy) * np.sin(a) + (x - cx) * np.cos(a) for a in (angle, angle + np.pi / 2)
        )
        length, width = rng.uniform((200, 8), (500, 25)) if kind < 2 else rng.uniform(40, 130, 2)
        spot = np.hypot(along / length, across / width) < 1
        looks = [
            0.15 * image,
            235 + 0.08 * image,
            5 + 0.1 * image,
            ndimage.gaussian_filter(image, 3),
        ]
        volume[z][spot] = (looks[kind] + rng.normal(0, 2, image.shape)).clip(0, 255)[spot]
        planted[z] |= spot
        kind = (kind + 1) % 4
    return planted
