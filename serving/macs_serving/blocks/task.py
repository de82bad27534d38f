"""The two things that the engine works with: blocks, and a task to do to each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from macs_core.box import Box
from macs_core.types import Array, Triple

Result = TypeVar("Result")
Services = Mapping[str, Callable[..., Any]]
Counts = Counter[str]
"""What some finished blocks add up to: their pixels under `DONE_PX`, and a task's own counts."""
DONE_PX = "done_px"

MANY_THREADS = 8
"""From here on, threads wait for each other more than they gain. On 16 cores, helper processes
passed 425 Mpx/s and threads 246."""


@dataclass(frozen=True)
class Block:
    write: Box
    """The block's own part of the job. The blocks of a job do not overlap."""
    read: Box
    """The same with its halo: all that the result depends on."""
    position: int
    """How many of the job's pixels lie in earlier blocks."""

    def from_section(self, z: int) -> "Block":
        """What is left once the sections before `z` are done. Only without a halo in z."""
        skipped = (z - self.write.z.start) * self.write.section(z).size
        write, read = (Box(range(z, b.z.stop), b.y, b.x) for b in (self.write, self.read))
        return Block(write, read, self.position + skipped)

    def sections(self, z: range) -> "Block":
        write, read = (Box(z, box.y, box.x) for box in (self.write, self.read))
        return Block(write, read, self.from_section(z.start).position)


@dataclass(frozen=True)
class BlockGrid:
    """The blocks of a region, always in the same order."""

    region: Box
    shape: Triple
    with_halo: Callable[[Box], Box]
    parts: Sequence[Box] | None = None
    """Only these parts of the region are done."""

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def largest(self) -> Triple:
        """No block has a larger shape."""
        depth, height, width = map(min, self.shape, self.region.shape)
        return depth, height, width

    @property
    def _parts(self) -> Sequence[Box]:
        return [self.region] if self.parts is None else self.parts

    def __iter__(self) -> Iterator[Block]:
        position = 0
        for box in (box for part in self._parts for box in part.split(self.shape)):
            yield Block(box, self.with_halo(box), position)
            position += box.size


class Task(ABC, Generic[Result]):
    """Only `is_done` and `do` are required.

    `start`, `read` and `do` run wherever the workers are, so a task must be picklable. The other
    methods run in the process that began the job.
    """

    by_section = False
    """The task is 2D. A deep block is then read once, and its sections are done side by side."""
    least_batch_px = 0
    """A process gets at least this much at a time, such as a section that decodes as a whole."""

    def sections_at_once(self) -> int:
        """The most that `do` gets, if the task is `by_section`."""
        return 1

    def slab_px(self, shape: Triple) -> int:
        """The pixels in that many sections of a block of this shape."""
        return self.sections_at_once() * shape[1] * shape[2]

    @abstractmethod
    def is_done(self, block: Block) -> bool:
        """Has a stopped job done this already?"""

    def start(self, threads: int) -> Any:
        """Get ready in this process, unless it is. The answer goes back to `Workers.start`."""

    def read(self, block: Block) -> Array | None:
        """The pixels of `block.read`. Reading runs ahead of `do`, on threads of its own."""
        return None

    @abstractmethod
    def do(self, block: Block, pixels: Array | None) -> Result:
        """Called from several threads, and again for the same block after a failure."""

    def keep(self, block: Block, result: Result) -> Mapping[str, int]:
        """Store a result, from several threads and in any order. Returns what to count."""
        return {}

    def note_done(self, counts: Counts) -> None:
        """Called in the blocks' order, once their results have been kept."""

    def save(self) -> None:
        """Make all that is done so far last. Called every few seconds, and at the end."""

    def helpers_wanted(self, threads: int) -> int:
        """How many helper processes would beat that many threads."""
        return threads if threads >= MANY_THREADS else 0

    def services(self) -> Services:
        """What helpers must leave to this process, such as the use of its GPU."""
        return {}

    def start_as_helper(self, services: Services) -> None:
        """In place of `start`. Each of `services` calls back to its namesake."""
        self.start(1)
