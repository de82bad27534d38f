"""The intensities that an imported network expects, as a mapping from our grey levels."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from macs_core.preprocessing.intensity import Levels
from macs_core.types import GREY_MEAN, GREY_STD, Array

SCALINGS = ("unit", "standard", "raw", "symmetric", "imagenet")
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Affine:
    """x = clip(gain × grey + offset), with one value, or one for each channel."""

    gain: Array
    offset: Array
    clip: tuple[float, float] | None = None

    @classmethod
    def to_raw(cls, own: Levels) -> Self:
        """To the stored values of the volume that the network was trained on.

        So any other volume reaches the network with the brightness and contrast that it knows.
        """
        gain = own.std / GREY_STD
        return cls(np.array([gain]), np.array([own.mean - GREY_MEAN * gain]))

    def __call__(self, grey: Array) -> Array:
        x: Array = grey[..., None] * self.gain + self.offset
        return x.clip(*self.clip) if self.clip else x

    def then(self, gain: Any, offset: Any) -> Self:
        gain, offset = np.broadcast_arrays(np.ravel(gain), np.ravel(offset))
        clip = self.clip and tuple(sorted(float(end * gain[0] + offset[0]) for end in self.clip))
        return replace(self, gain=self.gain * gain, offset=self.offset * gain + offset, clip=clip)  # type: ignore[arg-type]

    def standardised(self, mean: Any, std: Any) -> Self:
        return self.then(1 / np.ravel(std), -np.ravel(mean) / np.ravel(std))


def scaling(name: str, own: Levels, dtype: np.dtype[Any], channels: int) -> Affine:
    """One of the usual conventions."""
    raw = Affine.to_raw(own)
    top = np.iinfo(dtype).max if dtype.kind in "ui" else 1.0 if abs(own.mean) <= 1 else 255.0
    unit = raw.then(1 / top, 0)
    colours = slice(None) if channels == 3 else slice(1, 2)
    return {
        "raw": raw,
        "unit": unit,
        "standard": raw.standardised(own.mean, abs(own.std)),
        "symmetric": unit.then(2, -1),
        "imagenet": unit.standardised(IMAGENET_MEAN[colours], IMAGENET_STD[colours]),
    }[name]
