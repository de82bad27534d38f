"""`demo`: a first run, on a generated volume."""

from pathlib import Path

import tifffile

from macs_deploy.api.score import score
from macs_deploy.core.model import PathLike
from macs_deploy.core.phantom import phantom
from macs_deploy.core.progress import log
from macs_deploy.core.staging import job_key, staged
from macs_serving.run import Run

SHAPE = (4, 768, 1024)
PIXEL_NM = 4.0
SECTION_NM = 20.0


def demo(out: PathLike = "macs-demo") -> Run:
    """Write `volume.tif`, an EM-like stack, into the folder `out`, and score it into `run`."""
    volume = Path(out) / "volume.tif"
    if not volume.exists():
        log.info("Generating %s.", volume)
        with staged(volume, job_key("demo")) as stage:
            tifffile.imwrite(
                stage.path,
                phantom(SHAPE)[0],
                imagej=True,
                resolution=(1 / PIXEL_NM, 1 / PIXEL_NM),
                metadata={"axes": "ZYX", "unit": "nm", "spacing": SECTION_NM},
            )
    return score(volume, out=Path(out) / "run", k=10)
