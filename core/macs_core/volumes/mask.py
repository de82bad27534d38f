"""A user's mask: a job covers only the pixels where it is not zero."""

import numpy as np

from macs_core.box import Box, ceil_div
from macs_core.errors import require
from macs_core.grid import stacked
from macs_core.types import Array, Mask, Triple
from macs_core.volumes import VolumeLike, open_volume
from macs_core.volumes.volume import alpha_channel, colour_channels, decoded


class VolumeMask:
    """It spans the whole volume, at the same or any lower resolution.

    It means its stored values: Fiji shows 255 as black in many masks, but 255 is inside.
    """

    def __init__(self, source: VolumeLike, shape: Triple) -> None:
        self.volume = volume = open_volume(source, stored=True)
        (_, height, width), (_, rows, columns) = shape, volume.shape
        require(
            all(m <= n for m, n in zip(volume.shape, shape, strict=True))
            and abs(rows * width - columns * height) <= height + width,
            f"The mask {volume.name} has the shape {volume.shape}, which is not the volume's "
            f"{shape} at the same or a lower resolution.",
        )
        self._steps = [_step(n, m) for n, m in zip(shape, volume.shape, strict=True)]
        self._token = object()

    def inside(self, box: Box) -> Mask | bool:
        """True or False if the whole box agrees, and otherwise an array of the box's shape."""
        sections = [self._in_section(box.section(z)) for z in box.z]
        if all(section is sections[0] for section in sections) and isinstance(sections[0], bool):
            return sections[0]
        return stacked([np.broadcast_to(section, box.shape[1:]) for section in sections])

    def _in_section(self, box: Box) -> Mask | bool:
        z, y, x = (
            np.minimum(np.arange(axis.start, axis.stop) // step, n - 1).astype(int)
            for axis, step, n in zip(box.axes, self._steps, self.volume.shape, strict=True)
        )
        # Sections that share the mask's chunks are read together, and kept as bits.
        depth = min(self.volume.chunks[0], 64)
        first = z[0] // depth * depth
        part = Box(
            self.volume.box.z[first : first + depth], range(y[0], y[-1] + 1), range(x[0], x[-1] + 1)
        )
        bits = decoded(
            (self._token, part), lambda: np.packbits(_not_zero(self.volume.read_channels(part)), -1)
        )
        coarse = np.unpackbits(bits[z[0] - first], -1, count=len(part.x)).view(bool)
        if coarse.all() or not coarse.any():
            return bool(coarse.flat[0])
        fine: Mask = coarse.take(x - x[0], 1).take(y - y[0], 0)
        return fine


def _not_zero(values: Array) -> Mask:
    """NaN and transparent pixels count as zero."""
    if values.ndim == 3:
        set_: Mask = (values > 0) | (values < 0)
        return set_
    alpha = alpha_channel(values)
    coloured: Mask = np.any(colour_channels(values) != 0, axis=-1)
    return coloured if alpha is None else coloured & (alpha != 0)


def _step(length: int, coarse: int) -> float:
    """Volume pixels per mask pixel: a whole number if binning explains the length."""
    factor = round(length / coarse)
    return factor if coarse in (length // factor, ceil_div(length, factor)) else length / coarse
