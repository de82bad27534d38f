"""What an annotator gets for each patch: the image, its surroundings and the model's proposal."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from macs_deploy.core.box import Box
from macs_deploy.core.intensity import Levels, normalise
from macs_deploy.core.runner import PROBABILITY, UNCERTAINTY
from macs_deploy.core.survey import without_nan
from macs_deploy.core.types import MEMBRANE, Array, Bytes
from macs_deploy.core.volumes import open_volume
from macs_serving.inference import infer
from macs_serving.plan import Plan
from macs_serving.run import ORIGINALS, Patch, Run

OUTPUTS = (PROBABILITY, UNCERTAINTY)
FOLDERS = ("patches", "context", "proposals", "labels", "rejected", ORIGINALS)
MARGIN_PX = 64


@dataclass(frozen=True)
class Crop:
    raw: Array
    proposal: Bytes
    uncertainty: Bytes


def context_box(patch: Patch) -> Box:
    return patch.box.grow(MARGIN_PX, sections=1)


def read_context(run: Run, patch: Patch, margin_px: int = MARGIN_PX) -> Array:
    """The patch with that much around it, from the run's own crop."""
    context = open_volume(run.context_of(patch))
    return without_nan(context.read(context.box.section(1).grow(margin_px - MARGIN_PX))[0])


def context_grey(run: Run, patch: Patch) -> Bytes:
    return normalise(read_context(run, patch), Levels(*patch.levels))


def make_folders(run: Path) -> None:
    for name in FOLDERS:
        shutil.rmtree(run / name, ignore_errors=True)  # Left by an attempt that was stopped.
        (run / name).mkdir()


def write_crop(run: Path, plan: Plan, patch: Patch) -> Crop:
    """Also notes in `patch` how it is normalised."""
    box, around = patch.box, context_box(patch)
    needed = plan.with_halo(box)
    read = Box.around([needed, around & plan.volume.box])
    pixels = plan.volume.read(read)
    result, _ = infer(plan, box, pixels[needed.within(read)][0])
    blank = np.zeros(box.shape[1:], np.uint8)
    probability, uncertainty = (result.pixels(name) if result else blank for name in OUTPUTS)
    crop = Crop(pixels[box.within(read)][0], (probability > 127) * np.uint8(MEMBRANE), uncertainty)
    patch.levels = result.levels() if result else plan.feed.levels(patch.z)

    # Beyond the volume lies a constant, so that the patch is always in the middle.
    context = np.full(around.shape, patch.levels[0]).astype(pixels.dtype)
    context[(around & read).within(around)] = pixels[(around & read).within(read)]
    for folder, image in (
        ("patches", crop.raw),
        ("context", context),
        ("proposals", crop.proposal),
        (ORIGINALS, crop.proposal),
    ):
        axes = "ZYX"[-image.ndim :]
        tifffile.imwrite(
            run / folder / f"{patch.stem}.tif",
            image,
            photometric="minisblack",
            metadata={"axes": axes},
        )
    return crop
