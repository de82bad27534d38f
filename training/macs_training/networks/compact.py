"""The default network, shaped for speed."""

from itertools import pairwise

from torch import Tensor, nn

from macs_training.networks.base import AddingDecoder, Network, conv, stages


class Compact(Network):
    """Works at a quarter of the resolution and below; its head gives 4 × 4 logits a position."""

    default_width = 24
    halo_px = 64

    def __init__(self, width: int) -> None:
        super().__init__(width, shuffle=4)
        widths = [width, 2 * width, 4 * width]
        self.encoder = nn.ModuleList(
            [nn.Sequential(conv(1, width, kernel=6, stride=4), conv(width, width))]
            + [nn.Sequential(conv(a, b, stride=2), conv(b, b)) for a, b in pairwise(widths)]
        )
        self.decoder = AddingDecoder(widths)

    def encode(self, x: Tensor) -> list[Tensor]:
        return stages(x, self.encoder)

    def decode(self, levels: list[Tensor]) -> Tensor:
        return self.decoder.forward(levels)
