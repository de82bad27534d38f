"""The unlabelled volume that a model is made for, and samples of its tissue."""

from functools import cached_property

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require_choice
from macs_deploy.core.feed import Feed
from macs_deploy.core.model import Model, open_model
from macs_deploy.core.sampling import sample_tissue
from macs_deploy.core.staging import job_key
from macs_deploy.core.survey import Survey, survey
from macs_deploy.core.types import Bytes
from macs_deploy.core.viewpoint import MEMBRANES, choose_viewpoint
from macs_deploy.core.volumes import Volume, VolumeLike, open_volume, pixel_size_nm
from macs_serving.mask import JobMask
from macs_serving.runtimes.engine import open_probe


class Target:
    def __init__(
        self,
        volume: VolumeLike,
        roi: str | None = None,
        mask: VolumeLike = None,
        pixel_size: float | None = None,
        membranes: str = "auto",
    ) -> None:
        require_choice("--membranes", membranes, MEMBRANES)
        self.volume, self.membranes = open_volume(volume), membranes
        self.extent = Box.parse(roi, self.volume.shape) if roi else self.volume.box
        self.mask = None if mask is None else JobMask(mask, self.volume.shape)
        self.pixel_size_nm = pixel_size_nm(self.volume, pixel_size)

    @property
    def inputs(self) -> list[Volume]:
        return [self.volume, self.mask.volume] if self.mask else [self.volume]

    @property
    def key(self) -> str:
        identities = [volume.identity for volume in self.inputs]
        return job_key(identities, self.extent, self.pixel_size_nm, self.membranes)

    @cached_property
    def usual_view(self) -> Survey:
        """As the default model sees it."""
        return self.seen_by(open_model())

    def seen_by(self, model: Model) -> Survey:
        return choose_viewpoint(
            [self.volume], model, self.pixel_size_nm, self.membranes, open_probe
        )

    def feed(self, factor: float) -> Feed:
        """With `factor` volume pixels along each of its own."""
        bright = (
            self.usual_view.bright_membranes
            if self.membranes == "auto"
            else self.membranes == "bright"
        )
        whole = survey([self.volume], factor)
        return Feed(self.volume, whole.inverted() if bright else whole)

    def sample(self, factor: float, count: int, side_px: int, seed: int = 0) -> list[Bytes]:
        """Normalised windows of tissue."""

        def allowed(box: Box) -> bool:
            return self.mask is None or self.mask.inside(box) is True

        return sample_tissue(self.feed(factor), count, side_px, seed, self.extent, allowed)
