"""A U-Net of residual blocks."""

from itertools import pairwise

from torch import Tensor, nn

from macs_training.networks.base import AddingDecoder, Network, conv, stages


class Residual(nn.Module):
    """relu(shortcut(x) + two 3×3 convolutions of x), halving the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(inputs, outputs, stride=2), conv(outputs, outputs)[:-1])
        self.shortcut = conv(inputs, outputs, kernel=2, stride=2)[:-1]

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total.relu()


class ResUNet(Network):
    """A stem to half resolution, three residual levels, and skips added on the way up."""

    default_width = 16
    halo_px = 64

    def __init__(self, width: int) -> None:
        super().__init__(width, shuffle=2)
        widths = [width, 2 * width, 3 * width, 4 * width]
        self.encoder = nn.ModuleList(
            [conv(1, width, kernel=4, stride=2)] + [Residual(a, b) for a, b in pairwise(widths)]
        )
        self.decoder = AddingDecoder(widths)

    def encode(self, x: Tensor) -> list[Tensor]:
        return stages(x, self.encoder)

    def decode(self, levels: list[Tensor]) -> Tensor:
        return self.decoder.forward(levels)
