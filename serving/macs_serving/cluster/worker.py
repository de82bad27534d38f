"""One worker of a cluster. It reads its blocks itself, and sends back only what is to be kept."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from macs_deploy.core.box import Box
from macs_deploy.core.errors import MacsError, require
from macs_deploy.core.feed import Feed
from macs_deploy.core.survey import Survey
from macs_deploy.core.types import Array
from macs_deploy.core.volumes import open_volume
from macs_serving.mask import JobMask
from macs_serving.pipeline import Work, Workers
from macs_serving.plan import Plan
from macs_serving.run import ModelRecord
from macs_serving.runtimes.engine import Choice, LoadModule

Results = list[tuple[Box, list[Array]]]


@dataclass(frozen=True)
class Job:
    """A plan in a form that can travel: names in place of open files."""

    key: str
    volume: str
    mask: str | None
    model: ModelRecord
    survey: Survey
    factor: float
    extent: Box
    outputs: Sequence[str]
    choice: Choice
    threads: int
    load_module: LoadModule

    @classmethod
    def of(cls, plan: Plan) -> Self:
        volumes = [plan.volume, *([plan.mask.volume] if plan.mask else [])]
        require(
            not any(volume.format == "array" for volume in volumes),
            "Workers open the volume and mask themselves, so a cluster needs paths, not arrays.",
        )
        return cls(
            plan.key,
            plan.volume.name,
            plan.mask.volume.name if plan.mask else None,
            ModelRecord.of(plan.model),
            plan.feed.survey,
            plan.feed.factor,
            plan.extent,
            plan.outputs,
            plan.choice,
            plan.threads,
            plan.load_module,
        )

    def plan(self) -> Plan:
        volume = open_volume(self.volume)
        plan = Plan(
            Feed(volume, self.survey, self.factor),
            self.model.open(),
            self.extent,
            self.outputs,
            self.choice,
            self.threads,
            self.load_module,
            mask=JobMask(open_volume(self.mask), volume.shape) if self.mask else None,
        )
        require(
            plan.key == self.key,
            f"A worker sees another {self.volume}, model or version of macs-deploy. "
            "Every node needs the same files at the same paths.",
        )
        return plan


class Worker:
    """Keeps its plan, and so its compiled model, from task to task. Errors come back as values."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._lock = threading.Lock()

    def _started(self, job: Job) -> Plan:
        with self._lock:
            plan = self._plan
            if not plan or (plan.key, plan.outputs) != (job.key, job.outputs):
                self._plan = plan = job.plan().started()
            return plan

    def start(self, job: Job) -> Choice | MacsError:
        try:
            return self._started(job).choice
        except MacsError as error:
            return error

    def compute(self, job: Job, work: Work, blocks: Sequence[Box]) -> Results | MacsError:
        results: Results = []
        try:
            plan = self._started(job)
            list(Workers().compute(plan, work, blocks, lambda *tile: results.append(tile)))
        except MacsError as error:
            return error
        return results
