"""Generated tissue that looks like EM, for the demo, self-tests, tests and benchmarks."""

from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage, spatial

from macs_core.progress import log
from macs_core.staging import job_key, staged
from macs_core.types import Array, Bytes, Triple

CELL_PX = 55
SECTION_PX = 5
"""The distance between sections."""


def phantom(shape: Triple, seed: int = 0, noise: float = 10.0) -> tuple[Bytes, Array]:
    """An 8-bit volume of dark-walled cells with vesicles and mitochondria, and its neuron ids.

    Id 0 marks the membranes.
    """
    rng = np.random.default_rng(seed)
    depth, height, width = shape

    def field(scale_px: float) -> Array:
        """Smooth noise of unit variance."""
        size = (int(height / scale_px) + 4, int(width / scale_px) + 4)
        smooth: Array = ndimage.zoom(rng.normal(size=size), scale_px, order=2)[:height, :width]
        return smooth

    size = np.array([depth * SECTION_PX + CELL_PX, height, width], float)
    count = max(8, round(size.prod() / CELL_PX**3))
    centres = spatial.KDTree(rng.random((count, 3)) * size - (CELL_PX / 2, 0, 0))
    has_vesicles, tone = rng.random(count) < 0.25, rng.normal(170, 8, count)
    y, x = np.mgrid[:height, :width]
    y, x = y + 7 * field(48) + field(12), x + 7 * field(48) + field(12)

    volume, ids = np.empty(shape, np.uint8), np.empty(shape, np.uint32)
    for z in range(depth):
        cell = centres.query(np.stack([np.full_like(y, z * SECTION_PX), y, x], -1), workers=-1)[1]
        border = (np.diff(cell, axis=0, append=cell[-1:]) != 0) | (
            np.diff(cell, axis=1, append=cell[:, -1:]) != 0
        )
        distance = ndimage.distance_transform_edt(~border)
        # Where a membrane is cut at a slant it fades, which is what makes a patch hard.
        sharpness = (0.85 + 0.3 * field(64)).clip(0.25, 1)
        image = tone[cell] + 7 * field(5) - 115 * sharpness * np.exp(-((distance / 2.6) ** 2))
        image -= 50 * ((field(4) > 1.1) & has_vesicles[cell] & (distance > 5))
        image -= (60 + 14 * field(3)) * ((field(40) > 1.3) & (distance > 7))
        image = ndimage.gaussian_filter(image, 0.9) + rng.normal(0, noise, image.shape)
        volume[z], ids[z] = image.clip(0, 255), np.where(distance <= 2, 0, cell + 1)
    return volume, ids


def write_demo(path: Path) -> None:
    log.info("Generating %s.", path)
    volume, metadata = phantom((4, 768, 1024))[0], {"axes": "ZYX", "unit": "nm", "spacing": 20}
    with staged(path, job_key("demo")) as stage:
        tifffile.imwrite(
            stage.path, volume, imagej=True, resolution=(1 / 4, 1 / 4), metadata=metadata
        )
