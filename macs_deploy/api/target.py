"""The unlabelled volume that `weigh`, `distill` and `adapt` take a sample of."""

from macs_deploy.core.box import Box
from macs_deploy.core.feed import Feed
from macs_deploy.core.progress import log
from macs_deploy.core.sampling import sample_tissue
from macs_deploy.core.staging import job_key
from macs_deploy.core.survey import survey
from macs_deploy.core.types import Bytes
from macs_deploy.core.volumes import VolumeLike, open_volume, pixel_size_nm
from macs_serving.mask import JobMask


class Target:
    def __init__(
        self,
        volume: VolumeLike,
        roi: str | None = None,
        mask: VolumeLike = None,
        pixel_size: float | None = None,
        membranes: str = "auto",
    ) -> None:
        self.volume, self.membranes = open_volume(volume), membranes
        self.extent = Box.parse(roi, self.volume.shape) if roi else self.volume.box
        self.mask = None if mask is None else JobMask(open_volume(mask), self.volume.shape)
        self.pixel_size_nm = pixel_size_nm(self.volume, pixel_size)

    @property
    def key(self) -> str:
        mask = self.mask and self.mask.volume.identity
        return job_key(self.volume.identity, self.extent, mask, self.pixel_size_nm, self.membranes)

    def sample(self, factor: float, count: int, side_px: int, seed: int) -> list[Bytes]:
        """Normalised windows of tissue, with `factor` volume pixels to each of theirs."""
        whole = survey([self.volume], factor, self.membranes)
        if whole.bright_membranes:
            log.info("Membranes are bright, so the volume is inverted.")

        def allowed(box: Box) -> bool:
            return self.mask is None or self.mask.inside(box) is True

        return sample_tissue(
            Feed(self.volume, whole, factor), count, side_px, seed, self.extent, allowed
        )
