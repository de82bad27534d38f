"""Opens the workers, does a task's remaining blocks, and saves it from time to time."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from macs_core.errors import needs_extra
from macs_core.memory import note_freed
from macs_core.progress import log, progress
from macs_serving.blocks.helpers import Helpers
from macs_serving.blocks.task import DONE_PX, Block, BlockGrid, Task
from macs_serving.blocks.workers import Resources, Workers

SAVE_SECONDS = 5.0


@contextmanager
def open_workers(resources: Resources, can_use_gpus: bool = False) -> Iterator[Workers]:
    if resources.cluster is None:
        yield Helpers(resources.local_threads)
        return
    with needs_extra("cluster"):
        from macs_serving.blocks.cluster.connection import connected
        from macs_serving.blocks.cluster.pool import Cluster
    with connected(resources.cluster), closing(Cluster(resources, can_use_gpus)) as cluster:
        yield cluster


def run_task(task: Task[Any], grid: BlockGrid, workers: Workers, title: str, name: str) -> int:
    """Returns how many pixels were left to do. `name` is the volume's, for the progress lines."""
    total, left = grid.size, sum(block.write.size for block in _remaining(task, grid))
    if left < total:
        log.info("Continuing a stopped job at %.0f%%.", 100 - 100 * left / total)
    saved = time.monotonic()
    with (
        progress(title, total / 1e6, "Mpx", (total - left) / 1e6, volume=name) as advance,
        closing(workers.compute(task, _remaining(task, grid), grid.largest)) as finished,
    ):
        for counts in finished:
            task.note_done(counts)
            advance(counts[DONE_PX] / 1e6)
            if time.monotonic() - saved > SAVE_SECONDS:
                task.save()
                note_freed()
                saved = time.monotonic()
    task.save()
    return left


def _remaining(task: Task[Any], grid: BlockGrid) -> Iterator[Block]:
    for block in grid:
        if task.is_done(block):
            continue
        if task.by_section and len(block.write.z) > 1:
            block = block.from_section(
                next(z for z in block.write.z if not task.is_done(block.sections(range(z, z + 1))))
            )
        yield block
