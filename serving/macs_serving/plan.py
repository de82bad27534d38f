"""A job's settings, resolved against its volume and model once, before any block runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from macs_deploy.core.box import Box, round_up
from macs_deploy.core.errors import require
from macs_deploy.core.feed import Feed
from macs_deploy.core.model import Model
from macs_deploy.core.progress import log
from macs_deploy.core.staging import job_key
from macs_deploy.core.survey import survey
from macs_deploy.core.threads import usable_cores
from macs_deploy.core.tissue import REACH_PX, SQUARE_PX
from macs_deploy.core.types import Triple
from macs_deploy.core.volumes import Volume, VolumeLike, open_volume, pixel_size_nm
from macs_serving.mask import JobMask
from macs_serving.runtimes import Engine, open_engine

BLOCK_BYTES = 192 << 20
"""The most that one block may hold, with its halo, when it follows a file's deep chunks."""
MIN_BLOCK_PX = 512
MAX_BLOCK_PX = 8192


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every job over a volume may be told."""

    runtime: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    roi: str | None = None
    mask: VolumeLike = None
    pixel_size: float | None = None
    membranes: str = "auto"
    threads: int | None = None
    block: int | None = None

    def key(self) -> str:
        """Of the options that can change a result."""
        mask = None if self.mask is None else open_volume(self.mask).identity
        return job_key(replace(self, mask=mask, threads=None, block=None))


@dataclass(frozen=True)
class Plan:
    """All lengths are in the volume's own pixels."""

    feed: Feed
    model: Model
    engine: Engine
    extent: Box
    pixel_size_nm: float | None = None
    mask: JobMask | None = None
    block_px: int | None = None

    @property
    def volume(self) -> Volume:
        return self.feed.volume

    @property
    def grid_px(self) -> int:
        """Blocks start on multiples of this, so pooling and squares fall alike in all of them."""
        step = math.lcm(SQUARE_PX, self.model.manifest.stride_px)
        return max(int(step * self.feed.factor), SQUARE_PX)

    @property
    def halo_px(self) -> int:
        reach = max(self.model.manifest.halo_px, REACH_PX)
        # Interpolation, on the way in or out, looks one pixel further.
        return round_up(
            math.ceil((reach + (self.feed.factor != 1)) * self.feed.factor), self.grid_px
        )

    def with_halo(self, box: Box) -> Box:
        return box.snap(self.grid_px).grow(self.halo_px) & self.volume.box

    def block_shape(self, multiple_px: int) -> Triple:
        """As large as the model allows; as deep as the file's chunks, and then as large as fits."""
        step = math.lcm(self.grid_px, multiple_px)
        depth, *sizes = self.volume.chunks[0], *self.volume.shape[1:]
        side = self.block_px or min(int(self.model.manifest.block_px * self.feed.factor), 4096)
        height = width = round_up(side, step)

        def section_bytes() -> int:
            spans = (
                min(a + 2 * self.halo_px, n) for a, n in zip((height, width), sizes, strict=True)
            )
            return math.prod(spans) * self.volume.dtype.itemsize

        while depth * section_bytes() > BLOCK_BYTES and width >= 2 * max(MIN_BLOCK_PX, step):
            height, width = sorted((height, round_up(width // 2, step)))
        while depth > 1 and depth * section_bytes() > BLOCK_BYTES:
            depth = (depth + 1) // 2
        return depth, height, width

    def for_outputs(self, outputs: Sequence[str]) -> "Plan":
        """The same plan, with the same runtime and precision, computing other outputs."""
        e = self.engine
        settled = {"runtime": e.runtime, "device": e.device, "precision": e.precision}
        return replace(
            self, engine=open_engine(self.model, outputs, [], **settled, threads=e.threads)
        )

    @cached_property
    def key(self) -> str:
        """Everything that decides a pixel's result."""
        return job_key(
            self.volume.identity,
            self.model.hash,
            str(self.engine),
            self.extent,
            self.feed.factor,
            self.feed.survey,
            self.mask and self.mask.volume.identity,
        )


def make_plan(
    source: VolumeLike,
    model: Model,
    outputs: Sequence[str],
    options: Options,
    surveyed: Sequence[Volume] = (),
) -> Plan:
    """`surveyed` are the volumes that settle grey levels and polarity, if more than this one."""
    threads = usable_cores() if options.threads is None else options.threads
    require(1 <= threads <= 1024, f"--threads is {threads}, but must be from 1 to 1024.")
    require(
        options.block is None or SQUARE_PX <= options.block <= MAX_BLOCK_PX,
        f"--block is {options.block}, but must be from {SQUARE_PX} to {MAX_BLOCK_PX} px.",
    )
    volume = open_volume(source)
    extent = Box.parse(options.roi, volume.shape) if options.roi else volume.box
    mask = None if options.mask is None else JobMask(open_volume(options.mask), volume.shape)
    size = pixel_size_nm(volume, options.pixel_size)
    factor = model.manifest.resampling(size)
    whole = survey(surveyed or [volume], factor, options.membranes)
    engine = open_engine(
        model,
        outputs,
        whole.windows,
        runtime=options.runtime,
        device=options.device,
        precision=options.precision,
        threads=threads,
    )
    for note in volume.notes:
        log.info("%s: %s", volume.name, note)
    if size and factor != 1:
        log.info("Pixels of %g nm are resampled to %g nm for the model.", size, size * factor)
    if whole.bright_membranes:
        log.info(
            "Membranes are bright, so the volume is inverted; --membranes dark overrides this."
        )
    log.info("Running %s with %s.", model.manifest.name, engine)
    return Plan(Feed(volume, whole, factor), model, engine, extent, size, mask, options.block)
