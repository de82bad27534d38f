"""The two networks that are shaped for speed."""

from torch import Tensor, nn

from macs_training.networks.base import AddingDecoder, Network, conv, stages


class Compact(Network):
    """Works at a quarter of the resolution and below; its head gives 4 × 4 logits a position."""

    default_width = 24
    halo_px = 64
    layers = (1, 1, 1)
    """At each level, after the layer that leads down to it."""

    def __init__(self, width: int) -> None:
        super().__init__(width, shuffle=4)
        widths = [width, 2 * width, 4 * width]
        self.encoder = nn.ModuleList()
        for level, (own, count) in enumerate(zip(widths, self.layers, strict=True)):
            down = conv(own // 2, own, stride=2) if level else conv(1, own, kernel=6, stride=4)
            self.encoder.append(nn.Sequential(down, *(conv(own, own) for _ in range(count))))
        self.decoder = AddingDecoder(widths)

    def encode(self, x: Tensor) -> list[Tensor]:
        return stages(x, self.encoder)

    def decode(self, levels: list[Tensor]) -> Tensor:
        return self.decoder.forward(levels)


class Slim(Compact):
    """The default. It gives up width, and gains a layer where that is cheap and sees far."""

    default_width = 16
    halo_px = 80
    layers = (1, 1, 2)
