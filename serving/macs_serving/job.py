"""A job in the form that other processes get it: the plan, and its blocks in tasks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from macs_deploy.core.box import Box
from macs_deploy.core.errors import BadVolume, require
from macs_deploy.core.feed import Feed
from macs_deploy.core.survey import Survey
from macs_deploy.core.volumes import open_volume
from macs_serving.mask import JobMask
from macs_serving.plan import Plan
from macs_serving.run import ModelRecord
from macs_serving.runtimes.engine import Choice, LoadModule


def can_travel(plan: Plan) -> bool:
    volumes = [plan.volume, *([plan.mask.volume] if plan.mask else [])]
    return not any(volume.format == "array" for volume in volumes)


@dataclass(frozen=True)
class Job:
    """A plan in a form that can travel: names in place of open files."""

    key: str
    volume: str
    mask: str | None
    model: ModelRecord
    survey: Survey
    extent: Box
    outputs: Sequence[str]
    choice: Choice
    threads: int
    load_module: LoadModule

    @classmethod
    def of(cls, plan: Plan) -> Self:
        if not can_travel(plan):
            raise BadVolume(
                "Workers open the volume and mask themselves, so a cluster needs paths, not arrays."
            )
        return cls(
            plan.key,
            plan.volume.name,
            plan.mask.volume.name if plan.mask else None,
            ModelRecord.of(plan.model),
            plan.feed.survey,
            plan.extent,
            plan.outputs,
            plan.choice,
            plan.threads,
            plan.load_module,
        )

    def plan(self) -> Plan:
        volume = open_volume(self.volume)
        plan = Plan(
            Feed(volume, self.survey),
            self.model.open(),
            self.extent,
            self.outputs,
            self.choice,
            self.threads,
            self.load_module,
            mask=JobMask(self.mask, volume.shape) if self.mask else None,
        )
        require(
            plan.key == self.key,
            f"A worker sees another {self.volume}, model or version of macs-deploy. "
            "Every node needs the same files at the same paths.",
        )
        return plan


def in_tasks(blocks: Iterable[Box], task_px: int) -> Iterator[list[Box]]:
    """Neighbouring blocks go together, since they share chunks and their section's levels."""
    task, pixels = [], 0
    for block in blocks:
        task.append(block)
        if (pixels := pixels + block.size) >= task_px:
            yield task
            task, pixels = [], 0
    if task:
        yield task
