"""Helper processes, for a machine that is quicker than one Python process can keep it busy.

A block costs a thousand short NumPy calls, and threads take turns at those: however many there
are, they pass about 1 Gpx/s. So each helper does some of the blocks, and calls back for what only
this process can do: to keep a result, and to use a device that it owns.
"""

import copy
import os
import pickle
import queue
import subprocess
import sys
import weakref
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from macs_core.errors import MacsError, TransientError
from macs_core.threads import ordered_map
from macs_core.types import Triple
from macs_serving.blocks.channel import Channel, open_ends
from macs_serving.blocks.task import Block, Counts, Services, Task
from macs_serving.blocks.workers import Keep, Workers, in_batches

LEAST_PX = 10**9
"""Threads finish a smaller volume before the helpers have started."""
BLOCKS_PER_BATCH = 4
"""With fewer, a helper would wait for its next batch too often."""
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Each block frees what the next one needs, so glibc should not hand that back in between.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class Helpers(Workers):
    """Plain threads where those are enough. The helpers end when this object does."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._idle: queue.SimpleQueue[_Helper] = queue.SimpleQueue()
        self._hired, self._worthwhile = 0, False

    def start(self, task: Task[Any], pixels: int) -> Any:
        self._worthwhile = pixels >= LEAST_PX and hasattr(os, "memfd_create")
        self._hire(task)  # They start up while the task does.
        return super().start(task, pixels)

    def _hire(self, task: Task[Any]) -> int:
        count = task.helpers_wanted(self.threads) if self._worthwhile else 0
        while self._hired < count:
            self._hired += 1
            self._idle.put(_Helper())
        return count

    def compute(
        self, task: Task[Any], blocks: Iterable[Block], shape: Triple, keep: Keep | None = None
    ) -> Generator[Counts, None, None]:
        if not (count := self._hire(task)):
            return super().compute(task, blocks, shape, keep)
        task.start(self.threads)
        # A result lies in the channel's memory, which the next message overwrites.
        services = {
            **task.services(),
            "keep": lambda b, r: (keep or task.keep)(b, copy.deepcopy(r)),
        }
        pickled = pickle.dumps((task, list(services)))

        def run(batch: list[Block]) -> Counts:
            helper = self._idle.get()
            try:
                return helper.do(pickled, batch, shape, services)
            except BaseException:
                helper = _Helper()  # The old one may be in the middle of its batch.
                raise
            finally:
                self._idle.put(helper)

        batch_px = max(BLOCKS_PER_BATCH * task.slab_px(shape), task.least_batch_px)
        return ordered_map(run, in_batches(blocks, batch_px), count)


class _Helper:
    def __init__(self) -> None:
        ours, theirs = open_ends()
        self._channel, self._task = Channel(*ours), b""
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

    def do(self, task: bytes, batch: list[Block], shape: Triple, services: Services) -> Counts:
        news, self._task = None if task == self._task else task, task
        name, arguments = self._exchange((news, batch, shape))
        while name in services:
            name, arguments = self._exchange(services[name](*arguments))
        outcome: Counts | MacsError = arguments[0]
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

    news, batch, shape = channel.receive()
    while True:
        outcome: Counts | MacsError
        try:
            if news:
                task, names = pickle.loads(news)
                task.start_as_helper({name: partial(ask, name) for name in names})
            outcome = sum(Workers(1).compute(task, batch, shape, partial(ask, "keep")), Counter())
        except MacsError as failure:
            outcome = failure
        news, batch, shape = ask("done", outcome)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The job has ended.
        _serve(Channel(*map(int, sys.argv[1:])))
