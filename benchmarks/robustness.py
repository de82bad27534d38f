"""What poor images and missing metadata cost: `python benchmarks/robustness.py tissue|scale`."""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

import macs_deploy
from common import PIXEL_NM, domain, header, row
from macs_core.progress import log

SECTIONS = 4
SIZES_NM = (1.5, 2, 2.5, 3, 5, 7, 10, 13, 16, 20)
BLOCK_PX = 64


def load(name, split):
    raw, mask = (
        np.stack([Image.open(p) for p in sorted((domain(name) / split / kind).iterdir())])
        for kind in ("raw", "membranes")
    )
    keep = SECTIONS * (3 if raw.shape[1] <= 256 else 1)
    return raw[:keep], mask[:keep] > 0


def predicted(volume, **options):
    with tempfile.TemporaryDirectory() as folder:
        facts = macs_deploy.predict(volume, out := Path(folder, "map.tif"), **options)
        return tifffile.imread(out).reshape(volume.shape), facts


def dice(found, truth):
    return 2 * ((found > 127) & truth).sum() / ((found > 127).sum() + truth.sum())


def gains(raw, rng):
    return raw * rng.permutation(np.geomspace(0.1, 10, len(raw)))[:, None, None].astype("f4")


def dim_tile(raw, rng, about_mean=False):
    volume, side = raw.astype("f4"), raw.shape[1] // 2
    tile = volume[:, : side + 9, : side + 9]
    level = tile.mean() * about_mean
    tile[:] = level + (tile - level) * rng.uniform(0.1, 0.25)
    return volume.round().astype("u1")


def noisy(raw, rng):
    return (raw + rng.normal(0, 2 * raw.std(), raw.shape)).astype("f4")


def precipitate(raw, rng):
    field = ndimage.gaussian_filter(rng.normal(size=raw.shape), (0, 6, 6))
    dirt = ndimage.gaussian_filter(1.0 * (field > np.percentile(field, 97)), (0, 1, 1))
    return (((raw - raw.mean()) * 0.6 + 170) * (1 - dirt) + 10 * dirt).clip(0, 255).astype("u1")


FLAWS = {
    "None": lambda raw, rng: raw,
    "Section gains of 0.1–10": gains,
    "A tile with 10–25% of the gain": dim_tile,
    "A tile with 10–25% of the contrast": lambda raw, rng: dim_tile(raw, rng, about_mean=True),
    "Noise of 2 standard deviations": noisy,
    "3% precipitate": precipitate,
}


def zeroed(found, truth, facts):
    """Skipped by the job, or else blocks that hold membrane and came out as all zeros."""
    side = found.shape[1] // BLOCK_PX * BLOCK_PX
    found, truth = (
        a[:, :side, :side].reshape(len(a), -1, BLOCK_PX, side // BLOCK_PX, BLOCK_PX).max((2, 4))
        for a in (found, truth)
    )
    return max(1 - facts["coverage"]["predicted"], (truth & (found == 0)).mean())


def tissue(split, seeds):
    header("Dice, most zeroed", *PIXEL_NM, "Polarity right")
    for name, spoil in FLAWS.items():
        cells, right = [], []
        for raw, truth in (load(each, split) for each in PIXEL_NM):
            dices, lost = [], []
            for seed in range(seeds):
                volume = spoil(raw, np.random.default_rng(seed))
                found, facts = predicted(volume)
                dices.append(dice(found, truth))
                lost.append(zeroed(found, truth, facts))
                inverted = macs_deploy.info(volume.max() - volume)["membranes"]
                right += [facts["membranes"] == "dark", inverted == "bright"]
            cells.append(f"{np.mean(dices):.3f}, {max(lost):.2%}")
        row(name, *cells, f"{sum(right)} of {len(right)}")


def scale(split):
    header("Dice without the size, less Dice with it", *(f"{nm} nm" for nm in SIZES_NM))
    for name, own_nm in PIXEL_NM.items():
        (raw, truth), cells = load(name, split), []
        for nm in SIZES_NM:
            size = [round(raw.shape[1] * own_nm / nm)] * 2
            volume, masks = (
                np.stack([Image.fromarray(image).resize(size, method) for image in images])
                for images, method in ((raw, Image.BICUBIC), (truth, Image.NEAREST))
            )
            chosen, given = (dice(predicted(volume, pixel_size=s)[0], masks) for s in (None, nm))
            cells.append(f"{chosen - given:+.3f}" if chosen != given else "0")
        row(name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["tissue", "scale"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    log.setLevel(logging.ERROR)
    if arguments.table == "tissue":
        tissue(arguments.split, arguments.seeds)
    else:
        scale(arguments.split)
