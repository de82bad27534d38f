"""A job's settings, resolved against its volume and model once, before any block runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from macs_deploy.core.box import Box, round_up
from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.feed import Feed
from macs_deploy.core.model import PRECISIONS, Model
from macs_deploy.core.progress import log
from macs_deploy.core.staging import job_key
from macs_deploy.core.survey import Survey
from macs_deploy.core.threads import usable_cores
from macs_deploy.core.tissue import REACH_PX, SQUARE_PX
from macs_deploy.core.types import Triple
from macs_deploy.core.viewpoint import MEMBRANES, choose_viewpoint
from macs_deploy.core.volumes import Volume, VolumeLike, open_volume, pixel_size_nm
from macs_serving.mask import JobMask, open_mask
from macs_serving.runtimes.catalogue import LARGE_BLOCK_PX, check_names, gpu_block_px, shares_blocks
from macs_serving.runtimes.engine import Choice, Engine, LoadModule, open_engine, open_probe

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
    cluster: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        check_names(self.runtime, self.device)
        require_choice("--membranes", self.membranes, MEMBRANES)
        require_choice("--precision", self.precision, ("auto", *PRECISIONS))
        require(
            self.threads is None or 1 <= self.threads <= 1024,
            f"--threads is {self.threads}, but must be from 1 to 1024.",
        )
        require(
            self.block is None or SQUARE_PX <= self.block <= MAX_BLOCK_PX,
            f"--block is {self.block}, but must be from {SQUARE_PX} to {MAX_BLOCK_PX} px.",
        )
        require(
            self.workers is None or (self.cluster and self.workers >= 1),
            "--workers needs --cluster, and must be at least 1.",
        )

    @property
    def choice(self) -> Choice:
        return Choice(self.runtime, self.device, self.precision)

    @cached_property
    def mask_volume(self) -> Volume | None:
        return None if self.mask is None else open_mask(self.mask)

    def watched(self, *volumes: Volume) -> list[Volume]:
        """All that a job over `volumes` reads."""
        return [*volumes, *filter(None, [self.mask_volume])]

    def key(self) -> str:
        """Of the options that can change a result."""
        mask = self.mask_volume and self.mask_volume.identity
        return job_key(self.choice.on_any_gpu(), self.roi, mask, self.pixel_size, self.membranes)


@dataclass(frozen=True)
class Plan:
    """All lengths are in the volume's own pixels."""

    feed: Feed
    model: Model
    extent: Box
    outputs: Sequence[str]
    choice: Choice
    threads: int
    load_module: LoadModule
    pixel_size_nm: float | None = None
    mask: JobMask | None = None
    block_px: int | None = None
    local_engine: Engine | None = None
    """None until the plan is started, and where a cluster's workers run the graph."""

    @property
    def engine(self) -> Engine:
        assert self.local_engine
        return self.local_engine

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
        """The first of several blocks gets its neighbours' size, so that few sizes occur."""
        grown = box.snap(self.grid_px).grow(self.halo_px)
        y, x = (
            range(len(axis)) if inner.start == 0 and 2 * len(inner) < length else axis
            for axis, inner, length in zip(
                grown.axes[1:], box.axes[1:], self.volume.shape[1:], strict=True
            )
        )
        return Box(box.z, y, x) & self.volume.box

    def _usual_block_px(self) -> int:
        form, choice = self.model.manifest, self.choice
        side = form.block_px
        if choice.device.startswith("cuda"):
            side = gpu_block_px(form)
        elif shares_blocks(form, choice.runtime, choice.precision, self.threads):
            side = LARGE_BLOCK_PX
        return min(int(side * self.feed.factor), MAX_BLOCK_PX // 2)

    def block_shape(self, multiple_px: int) -> Triple:
        """As large as the model allows; as deep as the file's chunks, and then as large as fits."""
        step = math.lcm(self.grid_px, multiple_px)
        depth, *sizes = self.volume.chunks[0], *self.volume.shape[1:]
        height = width = round_up(self.block_px or self._usual_block_px(), step)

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

    def started(self) -> "Plan":
        """With an engine in this process, which has proved itself on the volume's tissue."""
        engine = open_engine(
            self.model,
            self.outputs,
            self.feed.survey.windows,
            self.choice,
            self.threads,
            self.load_module,
            self.volume.box.size,
        )
        return replace(self, choice=engine.choice, local_engine=engine)

    def stopped(self, threads: int | None) -> "Plan":
        """Without its engine, and with this process's threads in place of a worker's."""
        return replace(self, local_engine=None, threads=threads or usable_cores())

    def for_crops(self, outputs: Sequence[str]) -> "Plan":
        """A few patches take this machine's CPU less time than a GPU needs to set up for them."""
        choice = self.choice
        if choice.device != "cpu":
            choice = Choice(device="cpu", precision="float32")
        # A precision that the pass has used has been checked on this tissue already.
        tissue = self.feed.survey.windows if choice.precision == "auto" else []
        engine = open_engine(self.model, outputs, tissue, choice, self.threads, self.load_module)
        return replace(self, outputs=outputs, choice=engine.choice, local_engine=engine)

    @cached_property
    def key(self) -> str:
        """What decides a pixel's result. Each worker works this out, so it lists no chunks;
        the job's stage has the volume's full identity in its name."""
        return job_key(
            self.volume.quick_identity,
            self.model.identity,
            self.choice.on_any_gpu(),
            self.extent,
            self.feed.survey,
            self.mask and self.mask.volume.quick_identity,
        )


def lay_out(
    source: VolumeLike,
    model: Model,
    outputs: Sequence[str],
    options: Options,
    load_module: LoadModule,
    settled: Survey | None = None,
) -> Plan:
    """The plan as far as the volume decides it. Whoever runs the blocks settles the runtime.

    `settled` is the volume's survey, if its scale and polarity have been decided already.
    """
    volume = open_volume(source)
    extent = Box.parse(options.roi, volume.shape) if options.roi else volume.box
    mask = JobMask(options.mask_volume, volume.shape) if options.mask_volume else None
    size = pixel_size_nm(volume, options.pixel_size)
    for note in volume.notes:
        log.info("%s: %s", volume.name, note)
    whole = settled or choose_viewpoint([volume], model, size, options.membranes, open_probe)
    feed, threads = Feed(volume, whole), options.threads or usable_cores()
    return Plan(
        feed,
        model,
        extent,
        outputs,
        options.choice,
        threads,
        load_module,
        size,
        mask,
        options.block,
    )
