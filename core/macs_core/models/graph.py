"""The contract between a model's graph and whatever runs it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from macs_core.grid import pad_to, resample
from macs_core.models.manifest import Manifest
from macs_core.types import Array, Bytes, Tensors

PIXELS = "pixels"
"""The image: normalised uint8 (N, 1, H, W)."""
GAIN, OFFSET = SCALING = "grey_gain", "grey_offset"
"""float32 (N, 1, 1, 1). A stored graph lacks these inputs. Each runtime puts them in front of it,
as floor(clip(pixels × gain + offset, 0, 255)), so that it can take raw bytes."""

PROBABILITY = "probability"
"""uint8 (N, 1, H, W): 255 p."""
UNCERTAINTY = "uncertainty"
"""uint8 (N, 1, H, W): 255 u / ln 2, clipped."""
ENTROPY = "entropy"
"""float32 (N, 1, H/16, W/16): the mean entropy in nats."""
VARIANCE = "variance"
"""float32 (N, 1, H/16, W/16): the mean Laplace variance of the logit."""
DESCRIPTOR = "descriptor"
"""float32 (N, 8, H/16, W/16): the principal components of the deepest features."""
FEATURES = "features"
"""float32 (N, D, h, w): the deepest features."""

SCORING_OUTPUTS = (ENTROPY, VARIANCE, DESCRIPTOR)
UNCHECKED = (DESCRIPTOR, FEATURES)
"""Self-tests leave these out: a fault in the features shows in every other output."""

POOL_PX = 16
DESCRIPTOR_SIZE = 8
VIEWS = ((0, False), (1, True), (2, False), (3, True))
"""Quarter turns, and whether mirrored."""

Values = TypeVar("Values", bound=Any)


class Runner(Protocol):
    """Computes the outputs that it was opened for, and no others. Threads may share one."""

    def __call__(self, inputs: Tensors) -> Tensors: ...


class Contestant(NamedTuple):
    """A model to measure, or a network that is about to become one."""

    manifest: Manifest
    predict: Callable[[Bytes], Bytes]
    """From a normalised image at the model's own scale, to 255 × the membrane probability."""


def score_of(entropy: Values, variance: Values | float) -> Values:
    """The paper's uncertainty, u = entropy + σ²/2, for arrays and tensors alike."""
    score: Values = entropy + variance / 2
    return score


def run_image(runner: Runner, grey: Bytes) -> Tensors:
    """One image in; the outputs without their batch axis and, if it is 1, their channel axis."""
    outputs = runner({PIXELS: np.ascontiguousarray(grey)[None, None]})
    return {name: v[0, 0] if v.shape[1] == 1 else v[0] for name, v in outputs.items()}


def predict_image(runner: Runner, manifest: Manifest, resampling: float, grey: Bytes) -> Bytes:
    """The probability for a normalised image of any size, in that image's own pixels."""
    scaled = pad_to(resample(np.ascontiguousarray(grey), resampling), manifest.stride_px)
    probability = resample(run_image(runner, scaled)[PROBABILITY], 1 / resampling)
    return probability[: len(grey), : grey.shape[1]]


def in_each_view(predict: Callable[[Bytes], Bytes], grey: Bytes) -> Iterator[Bytes]:
    """What `predict` makes of the image in each of the `VIEWS`, turned back."""
    for turns, mirrored in VIEWS:
        flip = np.s_[:: -1 if mirrored else 1]
        yield np.rot90(predict(np.ascontiguousarray(np.rot90(grey[flip], turns))), -turns)[flip]


def tile_grid(tile_px: tuple[int, int]) -> tuple[int, tuple[int, int]]:
    """The side of the part of a fixed tile that is kept, and the margins above and left of it."""
    short = min(tile_px)
    step = max(32, (short - short // 4) // 32 * 32)
    top, left = ((n - step) // 2 // POOL_PX * POOL_PX for n in tile_px)
    return step, (top, left)


def on_tiles(runner: Runner, tile_px: tuple[int, int] | None) -> Runner:
    """Runs a graph of fixed size over any image whose sides divide by the grid's step."""
    if tile_px is None:
        return runner
    step, (top, left) = tile_grid(tile_px)
    height, width = tile_px

    def kept(values: Array) -> Array:
        scale = height // values.shape[2]
        return values[
            ..., top // scale : (top + step) // scale, left // scale : (left + step) // scale
        ]

    def run(inputs: Tensors) -> Tensors:
        pixels = inputs[PIXELS]
        rows, columns = (range(0, n, step) for n in pixels.shape[2:])
        padded = np.pad(pixels, [(0, 0), (0, 0), (top, height), (left, width)], "symmetric")
        tiles = [
            [
                runner(inputs | {PIXELS: padded[..., y : y + height, x : x + width].copy()})
                for x in columns
            ]
            for y in rows
        ]
        return {
            name: np.block([[kept(t[name]) for t in row] for row in tiles]) for name in tiles[0][0]
        }

    return run


def disagreement(result: Tensors, expected: Tensors) -> float:
    """The largest, over `result`'s outputs, of the mean error relative to the mean magnitude."""
    errors = []
    for name, values in result.items():
        truth = expected[name].astype(np.float64).reshape(values.shape)
        # The floor keeps an almost empty map from turning one grey level into a large error.
        scale = max(np.abs(truth).mean(), 16.0 if values.dtype == np.uint8 else 1e-3)
        errors.append(np.abs(values - truth).mean() / scale)
    return float(np.nan_to_num(errors, nan=np.inf).max())
