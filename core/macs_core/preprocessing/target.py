"""What a job works on: a volume, a region and mask within it, and what the user said of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from macs_core.box import Box
from macs_core.defaults import AUTO
from macs_core.errors import require_choice
from macs_core.models.folder import Model, open_model
from macs_core.preprocessing.sampling import sample_tissue
from macs_core.preprocessing.survey import survey
from macs_core.preprocessing.view import View
from macs_core.preprocessing.viewpoint import MEMBRANES, choose_viewpoint
from macs_core.staging import job_key
from macs_core.types import Bytes
from macs_core.volumes import Volume, VolumeLike, open_volume, pixel_size_nm
from macs_core.volumes.mask import VolumeMask


@dataclass(frozen=True)
class Target:
    volume: Volume
    extent: Box
    mask: VolumeMask | None
    pixel_size_nm: float | None
    membranes: str
    """Dark, bright, or auto to let the model tell."""

    @classmethod
    def open(
        cls,
        source: VolumeLike,
        roi: str | None = None,
        mask: VolumeLike = None,
        pixel_size: float | None = None,
        membranes: str = AUTO,
    ) -> Self:
        require_choice("--membranes", membranes, MEMBRANES)
        volume = open_volume(source)
        return cls(
            volume,
            Box.parse(roi, volume.shape) if roi else volume.box,
            None if mask is None else VolumeMask(mask, volume.shape),
            pixel_size_nm(volume, pixel_size),
            membranes,
        )

    @property
    def inputs(self) -> list[Volume]:
        """All that a job reads, and that must not change meanwhile."""
        return [self.volume, self.mask.volume] if self.mask else [self.volume]

    @property
    def key(self) -> str:
        identities = [volume.identity for volume in self.inputs]
        return job_key(identities, self.extent, self.pixel_size_nm, self.membranes)

    @cached_property
    def usual_view(self) -> View:
        """As the default model sees it."""
        return self.seen_by(open_model())

    def seen_by(self, model: Model) -> View:
        chosen = choose_viewpoint([self.volume], model, self.pixel_size_nm, self.membranes)
        return View(self.volume, chosen)

    def at_scale(self, resampling: float) -> View:
        membranes = self.usual_view.survey.membranes if self.membranes == AUTO else self.membranes
        whole = survey([self.volume], resampling)
        return View(self.volume, whole.inverted() if membranes == "bright" else whole)

    def sample(self, resampling: float, count: int, side_px: int, seed: int = 0) -> list[Bytes]:
        """Normalised windows of tissue, from inside the region and the mask."""
        view = self.at_scale(resampling)
        return sample_tissue(view, count, side_px, seed, self.extent, self.mask)
