"""The block pipeline: read with a halo, run the graph, reduce, write, and note how far it is.

Reading, computing and writing overlap. Tiles (one section of one block) finish in a fixed order,
so a single count says what a stopped job had done.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from macs_deploy.core.box import Box
from macs_deploy.core.memory import churned
from macs_deploy.core.progress import log, progress
from macs_deploy.core.threads import ordered_map
from macs_deploy.core.types import Array, Triple
from macs_serving.checkpoint import Checkpoint
from macs_serving.coverage import Coverage
from macs_serving.inference import Inferred, infer, usual_image_shapes
from macs_serving.plan import BLOCK_BYTES, Plan

CHECKPOINT_SECONDS = 5.0

Reduce = Callable[[Inferred], Array]
Store = Callable[[Box, list[Array]], None]


class Sink(Protocol):
    @property
    def reduce(self) -> Reduce:
        """What to keep of a tile. It runs where the tile does, perhaps in another process."""

    def put(self, box: Box, values: Array) -> None:
        """Called from several threads, and perhaps again for the same tile after a restart."""

    def flush(self) -> None:
        """Make everything put so far last."""


@dataclass(frozen=True)
class Work:
    """What is done to each block of a job."""

    block: Triple
    reducers: Sequence[Reduce]


class Workers:
    """Who runs the blocks: here, this process's threads."""

    def start(self, plan: Plan) -> Plan:
        """The plan with its runtime, device and precision settled."""
        return plan.started()

    def compute(
        self, plan: Plan, work: Work, blocks: Iterable[Box], store: Store
    ) -> Generator[Coverage, None, None]:
        """Store each tile's results, and yield counts of its pixels, in the blocks' order."""

        def read(block: Box) -> tuple[Box, Array | None]:
            if plan.mask and all(plan.mask.inside(block.section(z)) is False for z in block.z):
                return block, None
            return block, plan.volume.read(plan.with_halo(block))

        def compute(tile: tuple[Box, Array | None]) -> Coverage:
            result, coverage = infer(plan, *tile)
            if result:
                store(result.box, [reduce(result) for reduce in work.reducers])
            return coverage

        plan.engine.expect(usual_image_shapes(plan, work.block))
        largest = Box.of(work.block).grow(plan.halo_px) & plan.volume.box
        fitting = BLOCK_BYTES // (largest.size * plan.volume.dtype.itemsize)
        ahead = max(1, min(2 * plan.threads, fitting))
        with closing(ordered_map(read, blocks, ahead, ahead)) as loaded:
            yield from ordered_map(compute, _tiles(loaded), plan.threads)


def _tiles(blocks: Iterator[tuple[Box, Array | None]]) -> Iterator[tuple[Box, Array | None]]:
    for block, raw in blocks:
        for i, z in enumerate(block.z):
            # A view would keep its whole block in memory while it waits.
            yield (
                block.section(z),
                None if raw is None else raw[i].copy() if len(raw) > 1 else raw[i],
            )
        del raw


def run_blocks(
    plan: Plan,
    region: Box,
    outputs: Sequence[tuple[Sink, Checkpoint]],
    title: str,
    workers: Workers,
) -> Coverage:
    """Do what the checkpoints say is left of `region`. Return the counts for all of it."""
    saved = time.monotonic()
    work = Work(outputs[0][1].block, [sink.reduce for sink, _ in outputs])
    done = min((checkpoint.done for _, checkpoint in outputs), key=lambda counts: counts.total)
    if done.total:
        log.info("Continuing a stopped job at %.0f%%.", 100 * done.total / region.size)

    def store(box: Box, results: list[Array]) -> None:
        for (sink, _), values in zip(outputs, results, strict=True):
            sink.put(box, values)

    def save() -> None:
        for sink, checkpoint in outputs:
            sink.flush()
            checkpoint.done = done
            checkpoint.save()
        churned()

    blocks = _remaining(region, work.block, done.total)
    with (
        progress(
            title, region.size / 1e6, "Mpx", done.total / 1e6, volume=plan.volume.name
        ) as advance,
        closing(workers.compute(plan, work, blocks, store)) as finished,
    ):
        for coverage in finished:
            done += coverage
            advance(coverage.total / 1e6)
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                save()
                saved = time.monotonic()
    save()
    if done.total:
        log.info("%s: %s.", plan.volume.name, done)
    return done


def _remaining(extent: Box, shape: Triple, done: int) -> Iterator[Box]:
    for block in extent.split(shape):
        if done < block.size:
            yield Box(block.z[done // block.section(0).size :], block.y, block.x)
        done = max(0, done - block.size)
