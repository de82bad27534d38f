"""A source as an ensemble uses it: at its own pixel size, whatever its architecture."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from macs_deploy.core.box import round_up
from macs_deploy.core.grid import pad_to, shrink
from macs_deploy.core.types import Array, Bytes
from macs_training.embeddings import embed
from macs_training.networks.base import Predictor
from macs_training.windows import as_batch

STATISTICS_BATCH = 16
STATISTICS_PX = 256


class Member(nn.Module):
    """Grey levels to membrane probability. `factor` input pixels make one of the source's."""

    def __init__(self, source: Predictor, factor: float = 1.0) -> None:
        super().__init__()
        self.source, self.factor = source, factor

    @property
    def stride_px(self) -> int:
        return max(16, int(self.source.stride_px * self.factor))

    @property
    def halo_px(self) -> int:
        interpolation = 0 if self.factor == 1 else 2
        return round_up(int((self.source.halo_px + interpolation) * self.factor), 16)

    def forward(self, grey: Tensor) -> Tensor:
        logits: Tensor = self.source(_rescale(grey, self.factor))
        return _rescale(logits.sigmoid(), 1 / self.factor)

    @torch.no_grad()
    def predict(self, grey: Bytes) -> Array:
        """For one image of any size."""
        tile = self.source.tile_px
        if tile:
            grey = grey[: tile[0], : tile[1]]
            padded = np.pad(
                grey, [(0, t - n) for t, n in zip(tile, grey.shape, strict=True)], "symmetric"
            )
        else:
            padded = pad_to(grey, self.stride_px)
        probability: Array = self(as_batch(padded))[0, 0, : len(grey), : grey.shape[1]].numpy()
        return probability

    def embed(self, images: Sequence[Bytes], limit: int) -> Array:
        return embed(self.source, (shrink(image, self.factor) for image in images), limit)

    @torch.no_grad()
    def with_statistics_of(self, images: Sequence[Bytes]) -> "Member":
        """A copy whose batch norm layers hold the mean and variance that `images` give."""
        source = copy.deepcopy(self.source) if self.source.has_batch_norm else None
        if source is None:
            return self
        for layer in source.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.momentum = None  # A plain mean over the batches.
        scaled = [pad_to(shrink(image, self.factor), 2 * source.stride_px) for image in images]
        height, width = np.min([image.shape for image in scaled], axis=0).clip(max=STATISTICS_PX)
        crops = torch.cat([as_batch(image[:height, :width]) for image in scaled])
        for batch in crops.tensor_split(-(-len(crops) // STATISTICS_BATCH)):
            source.train()(batch)
        return Member(source.eval(), self.factor)


def _rescale(x: Tensor, factor: float) -> Tensor:
    if factor > 1:
        return F.avg_pool2d(x, int(factor))
    return F.interpolate(x, scale_factor=1 / factor, mode="bilinear") if factor < 1 else x
