"""Parts of sections at a model's pixel size, with all that it takes to normalise them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from macs_core.grid import stacked
from macs_core.models.graph import GAIN, OFFSET, PIXELS
from macs_core.preprocessing.intensity import Levels, byte_scaling, normalise, to_grey
from macs_core.preprocessing.tissue import SQUARE_PX, Squares
from macs_core.types import Array, Bytes, Mask, Tensors


@dataclass(frozen=True)
class Prepared:
    """A stack of sections or, after indexing, one. All but `image` have an entry per square."""

    image: Array
    """Not yet normalised."""
    squares: Squares
    tissue: Mask
    live: Mask
    mean: Array
    std: Array
    """The levels that normalise each square: its section's, unless it lies in an odd tile."""
    odd: Mask
    """Much dimmer or brighter than its section. Only wide areas of such squares are tiles."""
    in_odd_tile: Mask

    def __getitem__(self, index: int | Array) -> "Prepared":
        arrays = self.tissue, self.live, self.mean, self.std, self.odd, self.in_odd_tile
        return Prepared(self.image[index], self.squares[index], *(each[index] for each in arrays))

    @cached_property
    def grey(self) -> Bytes:
        """One section, normalised."""
        (rows, columns), own = self.live.shape, self.in_odd_tile
        usual = own.argmin()
        grey = normalise(self.image, Levels(self.mean.flat[usual], self.std.flat[usual]))
        if own.any():
            squares, pixels = (
                values.reshape(rows, SQUARE_PX, columns, SQUARE_PX).swapaxes(1, 2)
                for values in (grey, self.image)
            )
            squares[own] = to_grey(
                pixels[own], self.mean[own, None, None], self.std[own, None, None]
            )
        return grey

    def graph_inputs(self) -> Tensors:
        """Of a stack. Bytes go in raw, for the graph to normalise. The rest is done here."""
        pixels = self.image
        gain, offset, exact = byte_scaling(self.mean[:, 0, 0], self.std[:, 0, 0])
        raw = exact & (pixels.dtype == np.uint8) & ~self.in_odd_tile.any((1, 2))
        if not raw.all():
            pixels = stacked([pixels[n] if raw[n] else self[n].grey for n in range(len(raw))])
        scaling = np.where(raw, [gain, offset], [[1], [0]]).astype(np.float32)
        gain, offset = scaling.reshape(2, -1, 1, 1, 1)
        return {PIXELS: pixels[:, None], GAIN: gain, OFFSET: offset}
