"""One worker of a cluster. It reads its blocks itself, and sends back only their results."""

import os
import pickle
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from macs_core.errors import MacsError
from macs_core.types import Triple
from macs_serving.blocks.helpers import Helpers
from macs_serving.blocks.task import Block, Counts, Task


class Worker:
    """Keeps its task, and so a compiled model, from batch to batch. Errors come back as values."""

    def __init__(self, threads: int, has_gpu: bool) -> None:
        if not has_gpu:  # A GPU that Ray has not granted is someone else's.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._workers, self._lock = Helpers(threads), threading.Lock()
        self._started: tuple[bytes, Task[Any], object] | None = None

    def _task(self, pickled: bytes, pixels: int) -> tuple[Task[Any], object]:
        with self._lock:
            if not self._started or self._started[0] != pickled:
                task = pickle.loads(pickled)
                self._started = pickled, task, self._workers.start(task, pixels)
            return self._started[1:]

    def start(self, pickled: bytes, pixels: int) -> object:
        try:
            return self._task(pickled, pixels)[1]
        except MacsError as error:
            return error

    def compute(
        self, pickled: bytes, pixels: int, blocks: Sequence[Block], shape: Triple
    ) -> list[tuple[Block, object]] | MacsError:
        results: list[tuple[Block, object]] = []

        def keep(block: Block, result: object) -> Counts:
            results.append((block, result))
            return Counter()

        try:
            list(self._workers.compute(self._task(pickled, pixels)[0], blocks, shape, keep))
        except MacsError as error:
            return error
        return results
