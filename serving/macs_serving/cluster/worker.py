"""One worker of a cluster. It reads its blocks itself, and sends back only what is to be kept."""

import threading
from collections.abc import Sequence

from macs_deploy.core.box import Box
from macs_deploy.core.errors import MacsError
from macs_deploy.core.types import Array
from macs_serving.coverage import Coverage
from macs_serving.helpers import Helped
from macs_serving.job import Job
from macs_serving.pipeline import Work
from macs_serving.plan import Plan
from macs_serving.runtimes.engine import Choice

Results = list[tuple[Box, list[Array]]]


class Worker:
    """Keeps its plan, and so its compiled model, from task to task. Errors come back as values."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._lock, self._workers = threading.Lock(), Helped()

    def _started(self, job: Job) -> Plan:
        with self._lock:
            plan = self._plan
            if not plan or (plan.key, plan.outputs) != (job.key, job.outputs):
                self._plan = plan = self._workers.start(job.plan())
            return plan

    def start(self, job: Job) -> Choice | MacsError:
        try:
            return self._started(job).choice
        except MacsError as error:
            return error

    def compute(
        self, job: Job, work: Work, blocks: Sequence[Box]
    ) -> tuple[Results, Coverage] | MacsError:
        results: Results = []
        try:
            plan = self._started(job)
            counts = self._workers.compute(plan, work, blocks, lambda *tile: results.append(tile))
            return results, sum(counts, Coverage())
        except MacsError as error:
            return error
