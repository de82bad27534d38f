"""run.json: what was scored, by which model and how, and the queue that came of it."""

from typing import Any, Self

from pydantic import BaseModel

from macs_core import defaults
from macs_core.box import Box
from macs_core.errors import require, require_choice
from macs_core.models.folder import Model
from macs_core.preprocessing.survey import Survey
from macs_core.preprocessing.target import Target
from macs_core.records import Versioned
from macs_core.runs.coverage import Coverage
from macs_core.types import Triple

STRATEGIES = ("diverse", "top", "macs", "random")
MAX_K = 9999
MAX_PATCH_PX = 2048
NEARBY_NM = 100.0
NEARBY_SECTIONS = 2
"""Sections this close show the same tissue: in nm, or as a count if their thickness is unknown."""


class Patch(BaseModel):
    rank: int
    z: int
    y: int
    x: int
    height: int
    width: int
    score: float
    entropy: float
    variance: float
    volume: str
    levels: tuple[float, float] = (0.0, 1.0)
    """Its section's mean and standard deviation, which normalise its crops for fine-tuning."""

    @property
    def box(self) -> Box:
        return Box.at((self.z, self.y, self.x), (1, self.height, self.width))

    @property
    def stem(self) -> str:
        return f"{self.rank:04d}"


class VolumeRecord(BaseModel):
    name: str
    format: str
    shape: Triple
    roi: str
    mask: str | None = None
    offset: Triple = (0, 0, 0)
    stored_axes: dict[str, str] = {}
    pixel_size_nm: float | None = None
    section_nm: float | None = None
    resampling: float = 1.0
    """Volume pixels along one model pixel."""
    membranes: str = "dark"
    levels: tuple[float, float] = (0.0, 1.0)
    """Its tissue's mean and standard deviation, the latter negative for bright membranes."""
    precision: str = ""
    scores: str = "scores.zarr"
    scoring: str = ""
    """A digest of the volume, model and options, which the shards of one job share."""
    identity: str = ""
    """A digest of the volume alone."""
    coverage: Coverage | None = None
    sample: list[str] | None = None
    """The tiles that were scored, each written like `roi`. None if all of that was."""

    @classmethod
    def of(cls, target: Target, survey: Survey) -> Self:
        volume = target.volume
        return cls(
            name=volume.name,
            format=volume.format,
            shape=volume.shape,
            roi=str(target.extent),
            mask=target.mask.volume.name if target.mask else None,
            offset=volume.offset,
            stored_axes=volume.stored_axes,
            pixel_size_nm=target.pixel_size_nm,
            section_nm=volume.spacing_nm[0] if target.pixel_size_nm else None,
            resampling=survey.resampling,
            membranes=survey.membranes,
            levels=survey.levels,
            identity=volume.identity,
        )

    @property
    def extent(self) -> Box:
        return Box.parse(self.roi, self.shape)

    @property
    def scored(self) -> list[Box]:
        return [Box.parse(text, self.shape) for text in self.sample or [self.roi]]

    @property
    def spacing_nm(self) -> tuple[float, float, float]:
        """For viewers, which need some size: 1 where it is unknown."""
        size = self.pixel_size_nm or 1.0
        return self.section_nm or size, size, size

    def same_tissue(self, box: Box, nearby: int | None) -> Box:
        """`box`, with the same spot in the sections that show nearly the same."""
        if nearby is None and self.section_nm:
            nearby = min(max(1, round(NEARBY_NM / self.section_nm)), 50)
        return box.grow(0, NEARBY_SECTIONS if nearby is None else nearby)

    def in_viewer(self, box: Box) -> Box:
        z, y, x = (a + b for a, b in zip(box.start, self.offset, strict=True))
        return Box.at((z, y, x), box.shape)

    @property
    def is_array(self) -> bool:
        return self.name.startswith("<array")

    def is_known_as(self, other: Self) -> bool:
        """The very same file or array. For one that was moved, see `whereabouts`."""
        named = self.name == other.name and not self.is_array
        return self.shape == other.shape and (named or self.identity == other.identity != "")

    def looks_like(self, other: Self) -> bool:
        """The same file or, as far as the records can tell, a copy of its pixels."""
        alike = self.has_levels(other.levels, exactly=bool(self.identity and other.identity))
        return self.is_known_as(other) or (self.shape == other.shape and alike)

    def has_levels(self, levels: tuple[float, float], exactly: bool) -> bool:
        """Runs of the first release, which have no `identity`, sampled a little differently."""
        (mean, std), slack = self.levels, 0 if exactly else 0.1 * abs(self.levels[1])
        return abs(mean - levels[0]) <= slack and abs(abs(std) - abs(levels[1])) <= slack


class ModelRecord(BaseModel):
    name: str
    path: str
    """For a shipped model, its name."""
    hash: str

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(name=model.manifest.name, path=model.reference, hash=model.hash)


class Settings(BaseModel):
    """How a queue is chosen."""

    k: int = defaults.K
    patch: int = defaults.PATCH_PX
    strategy: str = defaults.STRATEGY
    seed: int = defaults.SEED
    nearby: int | None = None
    audit: bool = False
    """The patches are there to measure models with, and are never trained on."""
    exclude: list[str] = []
    """Links to the earlier rounds; see `history`."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From a user's options, in which None stands for the default."""
        named = {name: value for name, value in given.items() if value is not None}
        if named.get("audit"):
            require(
                named.setdefault("strategy", "random") == "random",
                "An audit is drawn at random, so --audit takes no other --strategy.",
            )
            named.setdefault("k", defaults.AUDIT_K)
        return cls(**named).checked()

    @property
    def quadrant_px(self) -> int:
        return self.patch // 2

    def checked(self) -> Self:
        require_choice("--strategy", self.strategy, STRATEGIES)
        require(1 <= self.k <= MAX_K, f"-k is {self.k}, but must be from 1 to {MAX_K}.")
        require(
            32 <= self.patch <= MAX_PATCH_PX and self.patch % 32 == 0,
            f"--patch is {self.patch}, but must be a multiple of 32, up to {MAX_PATCH_PX}.",
        )
        require(self.seed >= 0, f"--seed is {self.seed}, but must not be negative.")
        require(0 <= (self.nearby or 0) <= 1000, "--nearby must be from 0 to 1000 sections.")
        return self


class RunRecord(Versioned):
    job: str
    volume: str
    """The first of `volumes`."""
    volumes: list[VolumeRecord]
    failed: dict[str, str] = {}
    """Volumes of a batch that could not be scored, with the reason."""
    model: ModelRecord
    settings: Settings
    runtime: str
    device: str
    precision: str
    shard: str = ""
    """I/N, if this is one shard of a job. It then has scores but no queue."""
    timings: dict[str, float] = {}
    patches: list[Patch] = []
