"""The block pipeline: read with a halo, run the graph, reduce or write, and note how far it is.

Reading, computing and writing overlap. Tiles (one section of one block) finish in a fixed order,
so a single count says what a stopped job had done.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Protocol

from macs_deploy.core.box import Box
from macs_deploy.core.memory import churned
from macs_deploy.core.progress import log, progress
from macs_deploy.core.threads import ordered_map
from macs_deploy.core.types import Array, Triple
from macs_serving.checkpoint import Checkpoint
from macs_serving.inference import Inferred, infer
from macs_serving.plan import BLOCK_BYTES, Plan

CHECKPOINT_SECONDS = 5.0


class Sink(Protocol):
    def put(self, result: Inferred) -> None:
        """Called from several threads, and perhaps again for the same tile after a restart."""

    def flush(self) -> None:
        """Make everything put so far last."""


def run_blocks(plan: Plan, outputs: Sequence[tuple[Sink, Checkpoint]], title: str) -> float:
    """Do what the checkpoints say is left, and return the seconds that it took."""
    started, shape = time.monotonic(), outputs[0][1].block
    if done := min(checkpoint.done_px for _, checkpoint in outputs):
        log.info("Continuing a stopped job at %.0f%%.", 100 * done / plan.extent.size)

    def read(block: Box) -> tuple[Box, Array | None]:
        if plan.mask and all(plan.mask.inside(block.section(z)) is False for z in block.z):
            return block, None
        return block, plan.volume.read(plan.with_halo(block))

    def tiles(blocks: Iterator[tuple[Box, Array | None]]) -> Iterator[tuple[Box, Array | None]]:
        for block, raw in blocks:
            for i, z in enumerate(block.z):
                # A view would keep its whole block in memory while it waits.
                yield (
                    block.section(z),
                    None if raw is None else raw[i].copy() if len(raw) > 1 else raw[i],
                )
            del raw

    def compute(tile: tuple[Box, Array | None]) -> int:
        if result := infer(plan, *tile):
            for sink, _ in outputs:
                sink.put(result)
        return tile[0].size

    def save() -> None:
        for sink, checkpoint in outputs:
            sink.flush()
            checkpoint.done_px = done
            checkpoint.save()
        churned()

    threads = plan.engine.threads
    block_bytes = (
        Box.of(shape).grow(plan.halo_px) & plan.volume.box
    ).size * plan.volume.dtype.itemsize
    ahead = max(1, min(2 * threads, BLOCK_BYTES // block_bytes))
    saved = time.monotonic()
    with (
        progress(title, plan.extent.size / 1e6, "Mpx", done / 1e6) as advance,
        closing(ordered_map(read, _remaining(plan.extent, shape, done), ahead, ahead)) as blocks,
        closing(ordered_map(compute, tiles(blocks), threads)) as finished,
    ):
        for pixels in finished:
            done += pixels
            advance(pixels / 1e6)
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                save()
                saved = time.monotonic()
    save()
    return time.monotonic() - started


def _remaining(extent: Box, shape: Triple, done: int) -> Iterator[Box]:
    for block in extent.split(shape):
        if done < block.size:
            yield Box(block.z[done // block.section(0).size :], block.y, block.x)
        done = max(0, done - block.size)
