"""Hands blocks to whichever worker is free, and hands them out again if that fails."""

import pickle
import queue
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from macs_core.errors import MacsError, TransientError, require
from macs_core.progress import log
from macs_core.threads import ordered_map
from macs_core.types import Triple
from macs_serving.blocks.cluster.worker import Worker
from macs_serving.blocks.task import Block, Counts, Task
from macs_serving.blocks.workers import Keep, Resources, Workers, counted, in_batches

ATTEMPTS = 4
BATCHES_PER_WORKER = 2
"""One is read, or sent back, while the other is computed."""
MAX_THREADS_PER_GPU = 8
"""Unless the user gives more. It leaves a shared node some cores for other work."""
PATIENCE_SECONDS = 900.0
"""Long enough for a cluster to bring up a new node."""


class _Roster:
    """The workers that can take another batch. One that waits for a node holds no batch up."""

    def __init__(self, workers: Sequence[Any], task: bytes, pixels: int) -> None:
        self._free: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()
        self._places, self._lock = BATCHES_PER_WORKER * len(workers), threading.Lock()
        self.task, self.pixels = task, pixels
        for worker in workers:
            self.enlist(worker, BATCHES_PER_WORKER)

    def enlist(self, worker: Any, places: int = 1) -> None:
        """The places become free once the worker has started."""
        start = worker.start.options(max_task_retries=ATTEMPTS)
        started = start.remote(self.task, self.pixels).future()
        for _ in range(places):
            started.add_done_callback(lambda f: self.give_back(worker, f.exception() or f.result()))

    def give_back(self, worker: Any, answer: object) -> None:
        self._free.put((worker, answer))

    def take(self) -> tuple[Any, object]:
        """A worker that cannot start is left out, unless it is the last."""
        while True:
            try:
                worker, answer = self._free.get(timeout=PATIENCE_SECONDS)
            except queue.Empty:
                raise TransientError(
                    f"No worker has been free for {PATIENCE_SECONDS / 60:.0f} minutes. "
                    "Check the cluster with ray status, and run this again to continue."
                ) from None
            if not isinstance(answer, Exception):
                return worker, answer
            with self._lock:
                if self._places == 1:
                    self.give_back(worker, answer)  # For the other batches that are waiting.
                    raise TransientError(f"No worker can start. {answer}")
                self._places -= 1
            log.warning("A worker cannot start. %s", answer)


class Cluster(Workers):
    """A worker for each GPU or, with none to use, for every `threads` cores."""

    def __init__(self, resources: Resources, can_use_gpus: bool) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
        per_gpu = [cores // gpus for cores, gpus in sizes if gpus and can_use_gpus]
        if per_gpu:
            cores = min(resources.threads or MAX_THREADS_PER_GPU, *per_gpu)
            threads, count = resources.threads or max(cores, 1), sum(g for _, g in sizes)
        else:
            threads = cores = resources.threads or 1
            count = sum(available // cores for available, _ in sizes)
        require(count, f"No node of the cluster has {cores} cores for a worker.")
        actor: Any = ray.remote(Worker)
        settings = actor.options(
            num_cpus=cores,
            num_gpus=int(bool(per_gpu)),
            max_restarts=-1,
            max_concurrency=BATCHES_PER_WORKER,
        )
        super().__init__(threads)
        count = min(count, resources.workers or count)
        self._workers = [settings.remote(threads, bool(per_gpu)) for _ in range(count)]
        log.info("Workers: %d, with --threads %d.", count, threads)

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)

    def start(self, task: Task[Any], pixels: int) -> Any:
        """The answer is that of the first worker to be ready."""
        self._roster = _Roster(self._workers, pickle.dumps(task), pixels)
        worker, answer = self._roster.take()
        self._roster.give_back(worker, answer)
        return answer

    def compute(
        self, task: Task[Any], blocks: Iterable[Block], shape: Triple, keep: Keep | None = None
    ) -> Generator[Counts, None, None]:
        roster = self._roster
        roster.task = pickle.dumps(task)  # It may have settled more since `start`.
        shared = ray.put(roster.task)

        def run(batch: list[Block]) -> Counts:
            for attempt in range(1, ATTEMPTS + 1):
                worker, started = roster.take()
                try:
                    answer = ray.get(worker.compute.remote(shared, roster.pixels, batch, shape))
                except RayError as error:
                    reason = str(error).strip().splitlines()[-1]
                    answer = TransientError(f"A worker failed: {reason}")
                if not isinstance(answer, MacsError):
                    roster.give_back(worker, started)
                    return sum((counted(keep or task.keep, *each) for each in answer), Counter())
                roster.enlist(worker)
                if attempt < ATTEMPTS:
                    log.warning("Trying %s again. %s", batch[0].write, answer)
            raise answer

        batches = in_batches(blocks, max(4, 2 * self.threads) * task.slab_px(shape))
        return ordered_map(run, batches, BATCHES_PER_WORKER * len(self._workers))
