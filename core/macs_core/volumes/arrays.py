"""Anything that slices like a NumPy array, with its axes put in z, y, x order."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import imagecodecs
import numpy as np

from macs_core.box import Box
from macs_core.errors import require
from macs_core.types import Array, Triple
from macs_core.volumes.volume import UNKNOWN, Spacing, Volume


def resolve_axes(axes: str | None, shape: Sequence[int]) -> str:
    """Unless they are named, the last two axes are y and x; a last axis of up to 4 is channels."""
    if axes and len(axes) == len(shape) and "y" in axes and "x" in axes:
        return axes
    channels = "c" if len(shape) > 2 and shape[-1] <= 4 else ""
    return "?" * (len(shape) - len(channels) - 2) + "yx" + channels


def array_volume(
    array: Any,
    name: str,
    format: str,
    identify: Callable[[], str],
    *,
    axes: str | None = None,
    chunks: Sequence[int] | None = None,
    spacing_nm: Spacing = UNKNOWN,
    offset: Triple = (0, 0, 0),
) -> Volume:
    """`axes` has a letter for each axis; any long one but y, x and c counts the sections."""
    shape = tuple(int(n) for n in array.shape)
    require(len(shape) >= 2, f"{name} has the shape {shape}, and so holds no images.")
    require(all(shape), f"{name} is empty: its shape is {shape}.")
    axes = resolve_axes(axes, shape)
    y, x = axes.index("y"), axes.index("x")
    long = [i for i, n in enumerate(shape) if n > 1 and i not in (y, x)]
    colour = [i for i in long if axes[i] == "c" and shape[i] in (3, 4)]
    stack = [i for i in long if i not in colour]
    require(
        len(stack) <= 1 and not any(axes[i] == "c" and shape[i] == 2 for i in stack),
        f"{name} has the shape {shape} with axes {axes}, which is more than one stack of grey "
        "sections. Save the channel or time point that holds the EM by itself.",
    )
    kept = [*stack, y, x, *colour]

    def fetch(box: Box) -> Array:
        index: list[int | slice] = [0] * len(shape)
        wanted = [*box.slices[1 - len(stack) :], slice(None)]
        for axis, part in zip(kept, wanted, strict=False):
            index[axis] = part
        data = np.asarray(array[tuple(index)]).transpose([sorted(kept).index(i) for i in kept])
        return data if stack else data[None]

    def zyx(values: Sequence[int]) -> Triple:
        return int(values[stack[0]]) if stack else 1, int(values[y]), int(values[x])

    dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
    pieces = zyx(np.minimum(chunks, shape).tolist()) if chunks else (1, 1, 1)
    notes = [] if axes in ("yx", "?yx", "zyx") else [f"Shape {shape} is read with axes {axes}."]
    return Volume(
        name, format, zyx(shape), dtype, pieces, fetch, identify, spacing_nm, offset, notes
    )


def open_array(array: Any) -> Volume:
    require(
        hasattr(array, "shape") and hasattr(array, "dtype"),
        f"A volume is a path, an address or an array, not {type(array).__name__}.",
    )

    unique = uuid.uuid4().hex

    def identify() -> str:
        if type(array) is not np.ndarray:  # Lazy: whether it changed is unknown, so reuse nothing.
            return unique
        checksum = 0
        for part in array:
            data: Any = np.ascontiguousarray(part).ravel().view(np.uint8)
            checksum = imagecodecs.deflate_crc32(data, checksum)
        return f"{array.dtype}{array.shape}{checksum}"

    chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
    return array_volume(array, "<array>", "array", identify, chunks=chunks)
