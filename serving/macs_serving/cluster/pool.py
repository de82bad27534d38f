"""Hands blocks to whichever worker is free, and hands them out again if that fails."""

import math
import queue
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from macs_deploy.core.box import Box
from macs_deploy.core.errors import MacsError, TransientError, require
from macs_deploy.core.progress import log
from macs_deploy.core.threads import ordered_map
from macs_serving.cluster.connection import connected
from macs_serving.cluster.worker import Worker
from macs_serving.coverage import Coverage
from macs_serving.job import Job, in_tasks
from macs_serving.pipeline import Store, Work, Workers
from macs_serving.plan import Options, Plan
from macs_serving.runtimes.catalogue import check_names
from macs_serving.runtimes.engine import Choice

ATTEMPTS = 4
TASKS_PER_WORKER = 2
"""One is read, or sent back, while the other is computed."""
MAX_THREADS_PER_GPU = 8
PATIENCE_SECONDS = 900.0


@contextmanager
def open_cluster(address: str, options: Options) -> Iterator["Cluster"]:
    require(":" not in options.device, "A cluster uses every GPU. Give --device cuda, without :N.")
    with connected(address):
        cluster = Cluster(options)
        try:
            yield cluster
        finally:
            cluster.close()


class _Roster:
    """Each worker's free places for tasks. One that waits for a node holds no task up."""

    def __init__(self, workers: Sequence[Any], job: Job) -> None:
        self._free: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()
        self._places, self._lock = TASKS_PER_WORKER * len(workers), threading.Lock()
        for worker in workers:
            self.enlist(worker, job, TASKS_PER_WORKER)

    def enlist(self, worker: Any, job: Job, places: int = 1) -> None:
        """The places become free once the worker has started."""
        started = worker.start.options(max_task_retries=ATTEMPTS).remote(job).future()
        for _ in range(places):
            started.add_done_callback(lambda f: self.give_back(worker, f.exception() or f.result()))

    def give_back(self, worker: Any, answer: object) -> None:
        self._free.put((worker, answer))

    def take(self) -> tuple[Any, Choice]:
        """A worker that cannot start is left out, unless it is the last."""
        while True:
            try:
                worker, answer = self._free.get(timeout=PATIENCE_SECONDS)
            except queue.Empty:
                raise TransientError(
                    f"No worker has been free for {PATIENCE_SECONDS / 60:.0f} minutes. "
                    "Check the cluster with ray status, and run this again to continue."
                ) from None
            if isinstance(answer, Choice):
                return worker, answer
            with self._lock:
                if self._places == 1:
                    self.give_back(worker, answer)  # For the other tasks that are waiting.
                    raise TransientError(f"No worker can start. {answer}")
                self._places -= 1
            log.warning("A worker cannot start. %s", answer)


class Cluster(Workers):
    """A worker for each GPU or, with none to use, for every `threads` cores."""

    def __init__(self, options: Options) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
        devices = {backend.device for backend in check_names(options.runtime, options.device)}
        per_gpu = [cores // gpus for cores, gpus in sizes if gpus and "cuda" in devices]
        self._on_gpus = bool(per_gpu)
        if self._on_gpus:
            cores = min(options.threads or MAX_THREADS_PER_GPU, *per_gpu)
            self._threads, count = options.threads or max(cores, 1), sum(g for _, g in sizes)
        else:
            self._threads = cores = options.threads or 1
            count = sum(available // cores for available, _ in sizes)
        require(count, f"No node of the cluster has {cores} cores for a worker.")
        actor: Any = ray.remote(Worker)
        settings = actor.options(
            num_cpus=cores,
            num_gpus=int(self._on_gpus),
            max_restarts=-1,
            max_concurrency=TASKS_PER_WORKER,
        )
        self._workers = [settings.remote() for _ in range(min(count, options.workers or count))]
        log.info("Workers: %d, with --threads %d.", len(self._workers), self._threads)

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)

    def start(self, plan: Plan) -> Plan:
        """The first worker to be ready settles the runtime, and the others follow it."""
        choice = plan.choice
        if not self._on_gpus and choice.device == "auto" and choice.runtime != "tensorrt":
            choice = replace(choice, device="cpu")  # A GPU that Ray has not granted is not ours.
        plan = replace(plan, choice=choice, threads=self._threads)
        self._roster = _Roster(self._workers, Job.of(plan))
        worker, settled = self._roster.take()
        self._roster.give_back(worker, settled)
        return replace(plan, choice=settled)

    def compute(
        self, plan: Plan, work: Work, blocks: Iterable[Box], store: Store
    ) -> Generator[Coverage, None, None]:
        job = Job.of(plan)
        shared = ray.put(job)

        def run(task: list[Box]) -> Coverage:
            for attempt in range(1, ATTEMPTS + 1):
                worker, choice = self._roster.take()
                try:
                    answer = ray.get(worker.compute.remote(shared, work, task))
                except RayError as error:
                    answer = TransientError(
                        f"A worker failed: {str(error).strip().splitlines()[-1]}"
                    )
                if not isinstance(answer, MacsError):
                    self._roster.give_back(worker, choice)
                    for box, results in answer[0]:
                        store(box, results)
                    coverage: Coverage = answer[1]
                    return coverage
                self._roster.enlist(worker, job)
                if attempt < ATTEMPTS:
                    log.warning("Trying %s again. %s", task[0], answer)
            raise answer

        task_px = max(4, 2 * plan.threads) * math.prod(work.block[1:])
        return ordered_map(run, in_tasks(blocks, task_px), TASKS_PER_WORKER * len(self._workers))
