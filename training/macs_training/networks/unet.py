"""The U-Net of the MACS paper."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from macs_training.networks.base import Network, conv, stages


def _double(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs), conv(outputs, outputs))


class UNet(Network):
    """Five levels of two 3×3 convolutions, max pooling, transposed convolutions and skips."""

    default_width = 64
    halo_px = 96

    def __init__(self, width: int) -> None:
        super().__init__(width, shuffle=1)
        widths = [width << level for level in range(5)]
        self.encoder = nn.ModuleList(
            [_double(1, width)]
            + [nn.Sequential(nn.MaxPool2d(2), _double(a, b)) for a, b in pairwise(widths)]
        )
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.mix = nn.ModuleList(_double(b, a) for a, b in pairwise(widths))

    def encode(self, x: Tensor) -> list[Tensor]:
        return stages(x, self.encoder)

    def decode(self, levels: list[Tensor]) -> Tensor:
        x = levels[-1]
        for i in reversed(range(len(self.mix))):
            x = self.mix[i](torch.cat([levels[i], self.grow[i](x)], dim=1))
        return x
