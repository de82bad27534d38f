"""The modules that become ONNX graphs: uint8 pixels in, every output that a job may ask for."""

import math

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from macs_core.models.graph import (
    DESCRIPTOR,
    ENTROPY,
    FEATURES,
    POOL_PX,
    PROBABILITY,
    UNCERTAINTY,
    VARIANCE,
    score_of,
)
from macs_training.networks import Network
from macs_training.networks.descriptors import DescriptorHead
from macs_training.networks.laplace import LaplaceHead, entropy
from macs_training.networks.weights import Fits

fx.wrap("entropy")  # It asks for its input's device, which tracing cannot know.


def to_bytes(unit: Tensor, shuffle: int) -> Tensor:
    # The cast truncates on every runtime, so adding a half rounds.
    scaled = (unit * 255 + 0.5).clamp(0, 255)
    return (F.pixel_shuffle(scaled, shuffle) if shuffle > 1 else scaled).to(torch.uint8)


def _pooled(values: Tensor, shuffle: int) -> Tensor:
    """Scoring never needs the logits in pixel order: a mean over channels does as well."""
    return F.avg_pool2d(values, POOL_PX // shuffle)


def head_outputs(logits: Tensor, shuffle: int, variance: Tensor | float = 0.0) -> dict[str, Tensor]:
    nats = entropy(logits)
    return {
        PROBABILITY: to_bytes(logits.sigmoid(), shuffle),
        UNCERTAINTY: to_bytes(score_of(nats, variance) / math.log(2), shuffle),
        ENTROPY: _pooled(nats, shuffle).mean(1, keepdim=True),
    }


class Fused(nn.Module):
    """A network with its Laplace head."""

    def __init__(self, network: Network, fits: Fits) -> None:
        super().__init__()
        self.network, self.laplace = network, LaplaceHead(fits.hessian)
        self.descriptor = DescriptorHead(fits.components)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        logits, features, deepest = self.network.activations(pixels.float())
        squares, shuffle = features * features, self.network.shuffle
        return head_outputs(logits, shuffle, self.laplace(squares)) | {
            # The variance is linear in z², so pooling first is exact and far cheaper.
            VARIANCE: self.laplace(_pooled(squares, shuffle)).mean(1, keepdim=True),
            DESCRIPTOR: _pooled(self.descriptor(deepest), self.network.deepest_px),
            FEATURES: deepest,
        }
