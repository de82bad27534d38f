"""A source as an ensemble uses it: at its own pixel size, whatever its architecture."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from macs_core.box import ceil_div, round_up
from macs_core.grid import pad_to, resample
from macs_core.models.manifest import Manifest
from macs_core.types import Array, Bytes
from macs_training.data.windows import as_batch
from macs_training.networks.base import Predictor
from macs_training.networks.embeddings import embed

STATISTICS_BATCH = 16
STATISTICS_PX = 256


class Member(nn.Module):
    """Grey levels to membrane probability. `resampling` input pixels make one of the source's."""

    def __init__(self, source: Predictor, resampling: float = 1.0) -> None:
        super().__init__()
        self.source, self.resampling = source, resampling

    @property
    def stride_px(self) -> int:
        return max(16, int(self.source.stride_px * self.resampling))

    @property
    def halo_px(self) -> int:
        interpolation = 0 if self.resampling == 1 else 2
        return round_up(int((self.source.halo_px + interpolation) * self.resampling), 16)

    def forward(self, grey: Tensor) -> Tensor:
        logits: Tensor = self.source(_rescale(grey, self.resampling))
        return _rescale(logits.sigmoid(), 1 / self.resampling)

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

    def predict_bytes(self, grey: Bytes) -> Bytes:
        """255 × the probability, as a graph gives it."""
        return (255 * self.predict(grey)).round().astype(np.uint8)

    def embed(self, images: Sequence[Bytes], limit: int) -> Array:
        return embed(self.source, (resample(image, self.resampling) for image in images), limit)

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
        scaled = [
            pad_to(resample(image, self.resampling), 2 * source.stride_px) for image in images
        ]
        height, width = np.min([image.shape for image in scaled], axis=0).clip(max=STATISTICS_PX)
        crops = torch.cat([as_batch(image[:height, :width]) for image in scaled])
        for batch in crops.tensor_split(ceil_div(len(crops), STATISTICS_BATCH)):
            source.train()(batch)
        return Member(source.eval(), self.resampling)


class Weighed(NamedTuple):
    """Members that are ready to be written as an ensemble. The manifest has their weights."""

    manifest: Manifest
    members: Sequence[Member]
    tissue: Sequence[Bytes]


def _rescale(x: Tensor, resampling: float) -> Tensor:
    if resampling > 1:
        return F.avg_pool2d(x, int(resampling))
    return F.interpolate(x, scale_factor=1 / resampling, mode="bilinear") if resampling < 1 else x
