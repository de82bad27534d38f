"""Inference as a task of the block engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from macs_core.box import Box
from macs_core.defaults import AUTO
from macs_core.errors import require
from macs_core.progress import log
from macs_core.runs.coverage import Coverage
from macs_core.staging import job_key
from macs_core.threads import gpu_count
from macs_core.types import Array, Triple
from macs_serving.blocks.checkpoint import Checkpoint
from macs_serving.blocks.engine import open_workers, run_task
from macs_serving.blocks.task import DONE_PX, Block, BlockGrid, Counts, Services, Task
from macs_serving.blocks.workers import Resources, Workers
from macs_serving.inference.plan import Plan
from macs_serving.inference.result import Inferred, infer, usual_batch_shapes
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.runtimes.engine import Engine
from macs_serving.outputs.maps import Sink

GPU_THREADS = (4, 16)
"""A GPU job takes helpers from the first number of threads on, and at most the second."""

Reduce = Callable[[Inferred], Array]
"""What to keep of a box's outputs. It runs where the graph's results are, and is pickled."""
Outcome = tuple[Coverage, list[Array]]


class Inference(Task[Outcome]):
    """First `settle` its runtime. Then `run` it, with a sink and checkpoint for each reducer."""

    by_section = True

    def __init__(
        self,
        plan: Plan,
        outputs: Sequence[str],
        reducers: Sequence[Reduce],
        choice: Choice,
        shape: Triple | None = None,
    ) -> None:
        self.plan, self._outputs, self._reducers = plan, outputs, reducers
        self.choice, self._shape = choice, shape
        self.least_batch_px = math.prod(plan.volume.chunks)
        self._engine: Engine | None = None
        self._stores: Sequence[tuple[Sink, Checkpoint]] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plan, self._outputs, self._reducers, self.choice, self._shape)

    def settle(self, workers: Workers) -> None:
        """Replace each "auto" in `choice` by what works on the first worker to be ready."""
        self.choice = workers.start(self, self.plan.sample_px or self.plan.target.extent.size)
        log.info("Running %s with %s.", self.plan.model.manifest.name, self.choice)

    @property
    def key(self) -> str:
        """Of what was chosen for this job, on top of what the user gave."""
        return job_key(self.choice.on_any_gpu(), self.plan.view.survey)

    def block_shape(self, workers: Workers, side_px: int | None, multiple_px: int) -> Triple:
        usual = self.plan.usual_block_sides(self.choice, workers.threads)
        return self.plan.block_shape((side_px, side_px) if side_px else usual, multiple_px)

    def sections_at_once(self) -> int:
        return self.plan.sections_at_once(self._shape) if self._shape else 1

    def run(
        self,
        region: Box,
        stores: Sequence[tuple[Sink, Checkpoint]],
        workers: Workers,
        title: str,
        parts: Sequence[Box] | None = None,
    ) -> tuple[Coverage, int]:
        """Returns the counts for `region` or its `parts`, and how many pixels were left to do."""
        self._stores, name = stores, self.plan.volume.name
        self._behind = min((c for _, c in stores), key=lambda c: c.counts[DONE_PX])
        self._shape = self._behind.shape
        grid = BlockGrid(region, self._shape, self.with_halo, parts)
        left = run_task(self, grid, workers, title, name)
        coverage = Coverage(**{k: n for k, n in self._behind.counts.items() if k != DONE_PX})
        if coverage.total:
            log.info("%s: %s.", name, coverage)
        return coverage, left

    def with_halo(self, box: Box) -> Box:
        return self.plan.with_halo(box)

    def is_done(self, block: Block) -> bool:
        return self._behind.covers(block)

    def start(self, threads: int) -> Choice:
        if not self._engine or self._engine.choice != self.choice:
            self._engine = self.plan.open_engine(self._outputs, self.choice, threads)
            self.choice = self._engine.choice
        if self._shape:
            self._engine.expect(usual_batch_shapes(self.plan, self._shape))
        return self.choice

    def read(self, block: Block) -> Array | None:
        mask, box = self.plan.target.mask, block.write
        if mask and all(mask.inside(box.section(z)) is False for z in box.z):
            return None
        return self.plan.volume.read(block.read)

    def do(self, block: Block, pixels: Array | None) -> Outcome:
        assert self._engine
        result, coverage = infer(self.plan, self._engine.run, block.write, pixels)
        return coverage, [reduce(result) for reduce in self._reducers] if result else []

    def keep(self, block: Block, result: Outcome) -> Mapping[str, int]:
        for (sink, _), values in zip(self._stores, result[1], strict=False):
            sink.put(block.write, values)
        return vars(result[0])

    def note_done(self, counts: Counts) -> None:
        self._behind.counts += counts

    def save(self) -> None:
        for sink, checkpoint in self._stores:
            sink.flush()
            checkpoint.counts = self._behind.counts
            checkpoint.save()

    def helpers_wanted(self, threads: int) -> int:
        """Before the runtime is settled, this is for the device that the job will probably get."""
        device = self.choice.on_any_gpu().device
        arrays = any(volume.format == "array" for volume in self.plan.target.inputs)
        if arrays or self.plan.model.manifest.is_slow or device == "mps":
            return 0
        if device == "cuda" or (device == AUTO and gpu_count()):
            return min(threads, GPU_THREADS[1]) if threads >= GPU_THREADS[0] else 0
        return super().helpers_wanted(threads)

    def services(self) -> Services:
        assert self._engine
        return {"run": self._engine.run}

    def start_as_helper(self, services: Services) -> None:
        self._engine = Engine(services["run"], self.choice, lambda shapes: None)


def open_workers_for(choice: Choice, resources: Resources) -> AbstractContextManager[Workers]:
    require(
        resources.cluster is None or ":" not in choice.device,
        "A cluster uses every GPU. Give --device cuda, without :N.",
    )
    return open_workers(resources, any(backend.device == "cuda" for backend in choice.backends()))
