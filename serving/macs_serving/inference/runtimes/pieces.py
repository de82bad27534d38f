"""Smaller inputs, for a runner that cannot take the whole of one."""

import numpy as np

from macs_core.box import round_up
from macs_core.errors import MacsError
from macs_core.models.graph import PIXELS, Runner
from macs_core.progress import log
from macs_core.types import Array, Tensors


class TooLarge(MacsError):
    """A runner cannot hold an input of this size, though it may a smaller one."""


def one_by_one(runner: Runner, inputs: Tensors) -> Tensors:
    """Runs a batch as single images."""
    if (count := len(inputs[PIXELS])) == 1:
        return runner(inputs)
    results = [runner({name: v[n : n + 1] for name, v in inputs.items()}) for n in range(count)]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


class InPieces:
    """Halves what is too large. Each half has its halo, so the cut does not show in the result."""

    def __init__(self, runner: Runner, halo_px: int, stride_px: int) -> None:
        self._runner, self._stride_px = runner, stride_px
        self._halo_px = round_up(halo_px, stride_px)
        self._too_large_px = float("inf")

    def __call__(self, inputs: Tensors) -> Tensors:
        pixels = inputs[PIXELS]
        axis = 2 + int(pixels.shape[3] > pixels.shape[2])
        length = pixels.shape[axis]
        middle = round_up(length // 2, self._stride_px)
        can_cut = len(pixels) > 1 or middle + 2 * self._halo_px < length
        if pixels.size < self._too_large_px or not can_cut:
            try:
                return self._runner(inputs)
            except TooLarge as error:
                if not can_cut:
                    raise
                log.info("%s Going on with smaller blocks.", error)
                self._too_large_px = min(self._too_large_px, pixels.size)
        if len(pixels) > 1:
            return one_by_one(self, inputs)

        def part(values: Array, start: int, stop: int) -> Array:
            return values[(*[slice(None)] * axis, slice(start, stop))]

        def half(first: int, last: int) -> Tensors:
            start, stop = max(first - self._halo_px, 0), min(last + self._halo_px, length)
            kept = {}
            piece = np.ascontiguousarray(part(pixels, start, stop))
            for name, values in self(inputs | {PIXELS: piece}).items():
                step = (stop - start) // values.shape[axis]
                kept[name] = part(values, (first - start) // step, (last - start) // step)
            return kept

        before, after = half(0, middle), half(middle, length)
        return {name: np.concatenate([before[name], after[name]], axis) for name in before}
