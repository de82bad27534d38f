"""Regions of a volume, and grids of them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from macs_core.errors import MacsError, require
from macs_core.types import Array, Triple

Slices = tuple[slice, slice, slice]


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


@dataclass(frozen=True)
class Box:
    """A region in pixels. Each axis is a range, so its end is exclusive."""

    z: range
    y: range
    x: range

    @classmethod
    def at(cls, start: Triple, shape: Triple) -> Self:
        return cls(*(range(a, a + n) for a, n in zip(start, shape, strict=True)))

    @classmethod
    def of(cls, shape: Triple) -> Self:
        return cls.at((0, 0, 0), shape)

    @classmethod
    def of_image(cls, image: Array) -> Self:
        return cls.of((1, image.shape[0], image.shape[1]))

    @classmethod
    def around(cls, boxes: Sequence[Self]) -> Self:
        """The smallest box that holds them all."""
        axes = zip(*(box.axes for box in boxes), strict=True)
        return cls(*(range(min(r.start for r in rs), max(r.stop for r in rs)) for rs in axes))

    @classmethod
    def parse(cls, text: str, shape: Triple) -> Self:
        """`z0:z1,y0:y1,x0:x1`, where a missing number means the volume's edge."""
        match = re.fullmatch(",".join([r"(\d*):(\d*)"] * 3), text.replace(" ", ""))
        if not match:
            raise MacsError(f"--roi is {text!r}; write z0:z1,y0:y1,x0:x1, as in 0:10,:,512:2048.")
        ends = zip(match.groups()[::2], match.groups()[1::2], shape, strict=True)
        box = cls(*(range(int(a or 0), int(b or n)) for a, b, n in ends))
        require(
            box.size and box & cls.of(shape) == box,
            f"--roi {text} is empty or reaches outside the volume, which spans {cls.of(shape)}.",
        )
        return box

    def __str__(self) -> str:
        return ",".join(f"{axis.start}:{axis.stop}" for axis in self.axes)

    def __and__(self, other: Self) -> Self:
        pairs = zip(self.axes, other.axes, strict=True)
        return type(self)(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    @property
    def axes(self) -> tuple[range, range, range]:
        return self.z, self.y, self.x

    @property
    def start(self) -> Triple:
        return self.z.start, self.y.start, self.x.start

    @property
    def shape(self) -> Triple:
        return len(self.z), len(self.y), len(self.x)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> Slices:
        return self.within(self.of((0, 0, 0)))

    def within(self, outer: Self) -> Slices:
        """The slices that take this box out of an array that covers `outer`."""
        pairs = zip(self.axes, outer.start, strict=True)
        z, y, x = (slice(axis.start - origin, axis.stop - origin) for axis, origin in pairs)
        return z, y, x

    def section(self, z: int) -> Self:
        return type(self)(range(z, z + 1), self.y, self.x)

    def grow(self, margin_px: int, sections: int = 0) -> Self:
        pairs = zip(self.axes, (sections, margin_px, margin_px), strict=True)
        return type(self)(*(range(axis.start - m, axis.stop + m) for axis, m in pairs))

    def coarsen(self, step_px: int) -> Self:
        """The indices of the squares of `step_px` that this box touches."""
        y, x = (range(a.start // step_px, ceil_div(a.stop, step_px)) for a in (self.y, self.x))
        return type(self)(self.z, y, x)

    def refine(self, step_px: int) -> Self:
        y, x = (range(a.start * step_px, a.stop * step_px) for a in (self.y, self.x))
        return type(self)(self.z, y, x)

    def snap(self, step_px: int) -> Self:
        """Grown in y and x to multiples of `step_px`."""
        return self.coarsen(step_px).refine(step_px)

    def split(self, shape: Triple) -> Iterator[Self]:
        """Its parts on a grid of `shape` that starts at the volume's origin, x fastest."""
        pairs = zip(self.axes, shape, strict=True)
        for z, y, x in product(*(range(a.start // n * n, a.stop, n) for a, n in pairs)):
            yield self & self.at((z, y, x), shape)
