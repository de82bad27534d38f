"""A correction in its one explicit form, and the copy of it that a fine-tuned model keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from pydantic import BaseModel

from macs_core.box import Box
from macs_core.errors import explained
from macs_core.models.folder import Model
from macs_core.models.manifest import Manifest
from macs_core.records import Versioned, read_versioned, write_record
from macs_core.runs.folder import MARGIN_PX
from macs_core.runs.record import VolumeRecord
from macs_core.types import NOT_JUDGED, Bytes, Mask, Triple

LEARNT = "learnt"
INDEX = "index.json"


class Origin(BaseModel):
    job: str
    """Its run's. With `rank`, this tells one patch from all others, wherever the run is now."""
    rank: int
    run: str
    source: str
    """The name of the file that it was read from."""
    digest: str = ""
    """Of that file, if it was the patch's own."""
    encoding: str
    notes: list[str] = []
    pixel_size_nm: float | None
    resampling: float
    audit: bool = False
    volume_shape: Triple
    corner: Triple
    """Where the patch lies, so that no model is measured on tissue that it has learnt from."""

    @property
    def key(self) -> tuple[str, int]:
        return self.job, self.rank


class Index(Versioned):
    corrections: list[Origin]


@dataclass(frozen=True)
class Correction:
    origin: Origin
    grey: Bytes
    """The patch, normalised, with `MARGIN_PX` around it, in the volume's own pixels."""
    label: Bytes
    """The patch alone: 255 membrane, 0 not, 128 not judged."""
    began_as: Mask | None = None
    """The model's proposal, if the label was made by editing it. This is not stored."""

    @property
    def box(self) -> Box:
        height, width = self.label.shape
        return Box.at(self.origin.corner, (1, height, width))

    @property
    def image(self) -> Bytes:
        return self.grey[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]


def resampling_for(manifest: Manifest, scored: Origin | VolumeRecord) -> float:
    """Without a pixel size, a model sees the tissue at the scale at which it was scored."""
    size = scored.pixel_size_nm
    return manifest.resampling(size) if size else scored.resampling


def save_learnt(model_folder: Path, corrections: Sequence[Correction]) -> None:
    """Each is a TIFF of two planes, the image and its label, so that any viewer shows it."""
    (folder := model_folder / LEARNT).mkdir(exist_ok=True)
    for number, correction in enumerate(corrections, 1):
        label = np.pad(correction.label, MARGIN_PX, constant_values=NOT_JUDGED)
        planes = np.stack([correction.grey, label])
        tifffile.imwrite(folder / f"{number:04d}.tif", planes, compression="zlib")
    write_record(folder / INDEX, Index(corrections=[c.origin for c in corrections]))


def learnt_origins(model: Model) -> list[Origin]:
    index = model.path / LEARNT / INDEX
    return read_versioned(Index, index).corrections if index.is_file() else []


def load_learnt(model: Model) -> list[Correction]:
    corrections, folder = [], model.path / LEARNT
    for number, origin in enumerate(learnt_origins(model), 1):
        with explained(f"The labels in {folder} are damaged. Copy the model again"):
            grey, label = tifffile.imread(folder / f"{number:04d}.tif")
        corrections.append(
            Correction(origin, grey, label[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX])
        )
    return corrections
