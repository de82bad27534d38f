"""DeepLab v3+ on a small residual encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from macs_training.networks.base import Network, conv, stages
from macs_training.networks.resunet import Residual


class AtrousPyramid(nn.Module):
    """Parallel dilated convolutions. With no image-pooling branch, the halo stays finite."""

    def __init__(self, inputs: int, branch: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [conv(inputs, branch, kernel=1)] + [conv(inputs, branch, dilation=d) for d in (2, 4, 6)]
        )
        self.project = conv(4 * branch, inputs, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        joined: Tensor = self.project(torch.cat([branch(x) for branch in self.branches], dim=1))
        return joined


class DeepLab(Network):
    """An atrous pyramid at an eighth of the resolution, joined with features from a quarter."""

    default_width = 16
    halo_px = 96
    deepest_px = 8

    def __init__(self, width: int) -> None:
        super().__init__(2 * width, shuffle=4)
        self.encoder = nn.ModuleList(
            [
                nn.Sequential(conv(1, width, kernel=4, stride=2), Residual(width, 2 * width)),
                nn.Sequential(Residual(2 * width, 4 * width), AtrousPyramid(4 * width, 2 * width)),
            ]
        )
        self.narrow = conv(4 * width, 2 * width, kernel=1)
        self.mix = nn.Sequential(conv(4 * width, 2 * width), conv(2 * width, 2 * width))

    def encode(self, x: Tensor) -> list[Tensor]:
        return stages(x, self.encoder)

    def decode(self, levels: list[Tensor]) -> Tensor:
        context = F.interpolate(self.narrow(levels[1]), scale_factor=2.0, mode="bilinear")
        features: Tensor = self.mix(torch.cat([levels[0], context], dim=1))
        return features
