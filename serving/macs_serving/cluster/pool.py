"""Hands blocks to whichever worker is free, and hands them out again if that fails."""

import math
import queue
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from macs_deploy.core.box import Box
from macs_deploy.core.errors import MacsError, require
from macs_deploy.core.progress import log
from macs_deploy.core.threads import ordered_map
from macs_serving.cluster.connection import connected
from macs_serving.cluster.worker import Job, Worker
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
        self._idle: queue.SimpleQueue[tuple[Any, Future[Any]]] = queue.SimpleQueue()
        job = Job.of(plan)
        for worker in self._workers:
            self._enlist(worker, job, TASKS_PER_WORKER)
        worker, settled = self._take()
        self._idle.put((worker, settled))
        answer = settled.exception() or settled.result()
        if not isinstance(answer, Choice):
            raise MacsError(f"A worker cannot start. {answer}")
        return replace(plan, choice=answer)

    def _enlist(self, worker: Any, job: Job, tasks: int) -> None:
        """It gets tasks once it has started, so one that waits for a node holds none up."""
        idle = self._idle
        started = worker.start.options(max_task_retries=ATTEMPTS).remote(job).future()
        for _ in range(tasks):
            started.add_done_callback(lambda future: idle.put((worker, future)))

    def _take(self) -> tuple[Any, Future[Any]]:
        try:
            return self._idle.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            raise MacsError(
                f"No worker has been free for {PATIENCE_SECONDS / 60:.0f} minutes. "
                "Check the cluster with ray status, and run this again to continue."
            ) from None

    def compute(
        self, plan: Plan, work: Work, blocks: Iterable[Box], store: Store
    ) -> Generator[int, None, None]:
        job = Job.of(plan)
        shared = ray.put(job)

        def run(task: list[Box]) -> int:
            for attempt in range(1, ATTEMPTS + 1):
                worker, started = self._take()
                try:
                    answer = ray.get(worker.compute.remote(shared, work, task))
                except RayError as error:
                    answer = MacsError(f"A worker failed: {str(error).strip().splitlines()[-1]}")
                if not isinstance(answer, MacsError):
                    self._idle.put((worker, started))
                    for box, results in answer:
                        store(box, results)
                    return sum(block.size for block in task)
                self._enlist(worker, job, 1)
                if attempt < ATTEMPTS:
                    log.warning("Trying %s again. %s", task[0], answer)
            raise answer

        task_px = max(4, 2 * plan.threads) * math.prod(work.block[1:])
        return ordered_map(run, _tasks(blocks, task_px), TASKS_PER_WORKER * len(self._workers))


def _tasks(blocks: Iterable[Box], task_px: int) -> Iterator[list[Box]]:
    """Neighbouring blocks go together, since they share chunks and their section's levels."""
    task, pixels = [], 0
    for block in blocks:
        task.append(block)
        if (pixels := pixels + block.size) >= task_px:
            yield task
            task, pixels = [], 0
    if task:
        yield task
