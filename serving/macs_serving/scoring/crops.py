"""What an annotator gets for each patch: the image, its surroundings and the model's proposal."""

from dataclasses import dataclass

import numpy as np

from macs_core.box import Box
from macs_core.models.graph import PROBABILITY, UNCERTAINTY, Runner
from macs_core.runs.folder import MARGIN_PX, Run
from macs_core.runs.record import Patch
from macs_core.types import MEMBRANE, Array, Bytes
from macs_serving.inference.plan import Plan
from macs_serving.inference.result import infer

CROP_OUTPUTS = (PROBABILITY, UNCERTAINTY)


@dataclass(frozen=True)
class Crop:
    raw: Array
    proposal: Bytes
    uncertainty: Bytes


def write_crop(run: Run, plan: Plan, runner: Runner, patch: Patch) -> Crop:
    """Also notes in `patch` how it is normalised."""
    box, around = patch.box, patch.box.grow(MARGIN_PX, sections=1)
    needed = plan.with_halo(box)
    read = Box.around([needed, around & plan.volume.box])
    pixels = plan.volume.read(read)
    result, _ = infer(plan, runner, box, pixels[needed.within(read)])
    blank = np.zeros(box.shape[1:], np.uint8)
    probability, uncertainty = (
        result.pixels(name)[0] if result else blank for name in CROP_OUTPUTS
    )
    crop = Crop(pixels[box.within(read)][0], (probability > 127) * np.uint8(MEMBRANE), uncertainty)
    patch.levels = result.levels() if result else plan.view.levels(patch.z)

    # Beyond the volume lies a constant, so that the patch is always in the middle.
    context = np.full(around.shape, patch.levels[0]).astype(pixels.dtype)
    context[(around & read).within(around)] = pixels[(around & read).within(read)]
    run.write_crop("patches", patch, crop.raw)
    run.write_crop("context", patch, context)
    run.write_crop("proposals", patch, crop.proposal)
    run.write_crop(".proposals", patch, crop.proposal)
    run.write_crop(".maps", patch, probability)
    return crop
