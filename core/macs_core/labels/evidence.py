"""What an image, and the model's proposal for it, say about where membranes are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from macs_core.types import GREY_MEAN, GREY_STD, Array, Bytes, Mask

NEAR_PX = 5
"""A painted membrane accounts for a proposed one within this many model pixels."""
WIDE_PX = 13
"""No membrane is this wide, myelin aside."""
MYELIN_GREY = GREY_MEAN - 2 * GREY_STD
"""Membranes seldom get darker than this, and myelin usually is."""


@dataclass(frozen=True)
class Evidence:
    grey: Bytes
    """Normalised, so that membranes are dark, but in the label's own pixels."""
    proposal: Mask | None = None
    resampling: float = 1.0
    """The label's pixels along one model pixel."""

    def px(self, model_px: float) -> int:
        return max(1, round(model_px * self.resampling))

    @cached_property
    def darkness(self) -> Array:
        """How much darker each pixel is than its surroundings, in standard deviations.

        Published masks average 0.7–1.3 on membrane and about −0.25 elsewhere. A dark neuron
        averages about 0, like any wide area, which a plain grey level would not show.
        """
        image = self.grey.astype(np.float32)
        wide, narrow = (ndimage.uniform_filter(image, self.px(side) | 1) for side in (25, 3))
        darkness: Array = wide - narrow
        darkness /= darkness.std() or 1
        # Myelin is too wide to be darker than its surroundings, but nothing else is as black.
        darkness += (MYELIN_GREY - narrow).clip(0) / (GREY_STD / 2)
        return darkness

    def missed(self, membrane: Mask) -> Mask:
        """The proposed membrane that lies away from all painted membrane."""
        if self.proposal is None:
            return np.zeros_like(membrane)
        missed: Mask = self.proposal & ~grown(membrane, self.px(NEAR_PX))
        return missed

    def wide(self, area: Mask) -> Mask:
        """The parts of `area` that are wider than a membrane."""
        side = self.px(WIDE_PX) | 1
        wide: Mask = ndimage.maximum_filter(ndimage.minimum_filter(area, side), side)
        return wide


def grown(mask: Mask, radius_px: int) -> Mask:
    larger: Mask = ndimage.maximum_filter(mask, 2 * radius_px + 1)
    return larger
