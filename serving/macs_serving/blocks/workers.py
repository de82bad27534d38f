"""Who does the blocks. The plain case is this process's threads; helpers and Ray build on it."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from macs_core.errors import require
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Array, Triple
from macs_serving.blocks.task import DONE_PX, Block, Counts, Task

READ_AHEAD_PX = 192 << 20
"""Reading runs ahead by at most this much, but always by one block."""
MAX_BLOCK_PX = 8192

Keep = Callable[[Block, Any], Mapping[str, int]]
Loaded = tuple[Block, Array | None]


@dataclass(frozen=True)
class Resources:
    """How a job is spread over cores and machines. None of this shows in its result."""

    threads: int | None = None
    block_px: int | None = None
    cluster: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require(
            self.threads is None or 1 <= self.threads <= 1024,
            f"--threads is {self.threads}, but must be from 1 to 1024.",
        )
        require(
            self.block_px is None or 32 <= self.block_px <= MAX_BLOCK_PX,
            f"--block is {self.block_px}, but must be from 32 to {MAX_BLOCK_PX} px.",
        )
        require(
            self.workers is None or (self.cluster and self.workers >= 1),
            "--workers needs --cluster, and must be at least 1.",
        )

    @property
    def local_threads(self) -> int:
        return self.threads or usable_cores()


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        """In each process."""

    def start(self, task: Task[Any], pixels: int) -> Any:
        """Get ready for a job of that size. Returns what `task.start` does."""
        return task.start(self.threads)

    def compute(
        self, task: Task[Any], blocks: Iterable[Block], shape: Triple, keep: Keep | None = None
    ) -> Generator[Counts, None, None]:
        """Do and keep each of `blocks`, which have at most `shape`. Yields counts, in order."""

        def do(item: Loaded) -> Counts:
            return counted(keep or task.keep, item[0], task.do(*item))

        task.start(self.threads)
        ahead = max(1, min(2 * self.threads, READ_AHEAD_PX // (2 * math.prod(shape) or 1)))
        with closing(ordered_map(lambda b: (b, task.read(b)), blocks, ahead, ahead)) as loaded:
            parts = _slabs(loaded, task.sections_at_once()) if task.by_section else loaded
            yield from ordered_map(do, parts, self.threads)


def counted(keep: Keep, block: Block, result: object) -> Counts:
    return Counter({DONE_PX: block.write.size, **keep(block, result)})


def _slabs(loaded: Iterator[Loaded], depth: int) -> Iterator[Loaded]:
    for block, pixels in loaded:
        for slab in block.write.split((depth, block.write.y.stop, block.write.x.stop)):
            if pixels is None or slab == block.write:
                yield block.sections(slab.z), pixels
            else:  # A copy, because a view would keep the whole block in memory while it waits.
                yield block.sections(slab.z), pixels[slab.within(block.write)[0]].copy()
        del pixels


def in_batches(blocks: Iterable[Block], batch_px: int) -> Iterator[list[Block]]:
    """Neighbouring blocks go to one process together, since they share chunks of the file."""
    batch, pixels = [], 0
    for block in blocks:
        batch.append(block)
        if (pixels := pixels + block.write.size) >= batch_px:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch
