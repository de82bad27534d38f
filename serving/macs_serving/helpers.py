"""Helper processes, for a device that is quicker than one Python process can feed it.

A block costs a thousand short NumPy calls, and threads take turns at those: however many there
are, they pass about 1 Gpx/s. So each helper runs the ordinary pipeline on some of the blocks, and
calls back for what only this process can do, which is to run the graph and to store a result.
"""

import os
import queue
import subprocess
import sys
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from macs_deploy.core.box import Box
from macs_deploy.core.errors import MacsError, TransientError
from macs_deploy.core.threads import ordered_map
from macs_deploy.core.types import Array
from macs_serving.channel import Channel, open_ends
from macs_serving.coverage import Coverage
from macs_serving.job import Job, can_travel, in_tasks
from macs_serving.pipeline import Store, Work, Workers
from macs_serving.plan import Plan
from macs_serving.runtimes.catalogue import gpu_count
from macs_serving.runtimes.engine import Engine

LEAST_PX = 10**9
"""Threads finish a smaller volume before the helpers have started."""
LEAST_THREADS = {"cuda": 4, "cpu": 8}
MOST_FOR_A_GPU = 16
BLOCKS_PER_TASK = 4
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Each block frees what the next one needs, so glibc should not hand that back in between.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


def helper_count(plan: Plan) -> int:
    """Before the plan is started, this is for the device that it will probably get."""
    device = plan.choice.device.split(":")[0]
    if device == "auto":
        device = "cuda" if gpu_count() else "cpu"
    possible = hasattr(os, "memfd_create") and can_travel(plan) and device in LEAST_THREADS
    quick = plan.model.manifest.block_px > 512  # A wider network keeps any device busy.
    if not (possible and quick and plan.extent.size >= LEAST_PX):
        return 0
    if plan.threads < LEAST_THREADS[device]:
        return 0
    return plan.threads if device == "cpu" else min(plan.threads, MOST_FOR_A_GPU)


class Helped(Workers):
    """Plain threads where those are enough. The helpers end when this object does."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[_Helper] = queue.SimpleQueue()
        self._count = 0

    def start(self, plan: Plan) -> Plan:
        self._hire(helper_count(plan))  # They start up while the runtime does.
        return super().start(plan)

    def _hire(self, count: int) -> None:
        while self._count < count:
            self._count += 1
            self._idle.put(_Helper())

    def compute(
        self, plan: Plan, work: Work, blocks: Iterable[Box], store: Store
    ) -> Generator[Coverage, None, None]:
        if not (count := helper_count(plan)):
            return super().compute(plan, work, blocks, store)
        self._hire(count)

        def store_copies(box: Box, results: list[Array]) -> None:
            store(box, [values.copy() for values in results])

        # The survey's windows serve spot checks, which a helper does not make.
        job = replace(
            Job.of(plan), threads=1, survey=replace(plan.feed.survey, windows=[], places=[])
        )
        services: dict[str, Callable[..., object]] = {
            "run": plan.engine.run,
            "expect": plan.engine.expect,
            "store": store_copies,
        }

        def run(task: list[Box]) -> Coverage:
            helper = self._idle.get()
            try:
                return helper.do((job, work, task), services)
            except BaseException:
                helper = _Helper()  # The old one may be in the middle of its task.
                raise
            finally:
                self._idle.put(helper)

        _, height, width = work.block
        # Where a section decodes as a whole, a second helper would only decode it again.
        task_px = max(BLOCKS_PER_TASK * height * width, Box.of(plan.volume.chunks).size)
        return ordered_map(run, in_tasks(blocks, task_px), count)


class _Helper:
    def __init__(self) -> None:
        ours, theirs = open_ends()
        self._channel = Channel(*ours)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, theirs)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            pass_fds=theirs,
            process_group=0,  # Ctrl-C is for this process to handle.
        )
        for descriptor in theirs:
            os.close(descriptor)
        weakref.finalize(self, _end, process)

    def do(self, task: object, services: dict[str, Callable[..., object]]) -> Coverage:
        name, arguments = self._exchange(task)
        while name in services:
            name, arguments = self._exchange(services[name](*arguments))
        outcome: Coverage | MacsError = arguments[0]
        if isinstance(outcome, MacsError):
            raise outcome
        return outcome

    def _exchange(self, message: object) -> Any:
        try:
            self._channel.send(message)
            return self._channel.receive()
        except (EOFError, ConnectionError):
            raise TransientError(
                "A helper process has died, perhaps for lack of memory. "
                "Run this again to continue; fewer --threads need less."
            ) from None


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _serve(channel: Channel) -> None:
    def ask(name: str, *arguments: object) -> Any:
        channel.send((name, arguments))
        return channel.receive()

    plan: Plan | None = None
    job, work, blocks = channel.receive()
    while True:
        outcome: Coverage | MacsError
        try:
            if not plan or plan.key != job.key:
                engine = Engine(partial(ask, "run"), job.choice, partial(ask, "expect"))
                plan = replace(job.plan(), local_engine=engine)
            outcome = sum(Workers().compute(plan, work, blocks, partial(ask, "store")), Coverage())
        except MacsError as failure:
            outcome = failure
        job, work, blocks = ask("done", outcome)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The job has ended.
        _serve(Channel(*map(int, sys.argv[1:])))
