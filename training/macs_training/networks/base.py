"""The interface that every architecture offers."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from macs_core.types import GREY_MEAN, GREY_STD


class Activations(NamedTuple):
    logits: Tensor
    """(N, s², H/s, W/s): the logits of the s × s pixels under each position."""
    features: Tensor
    """(N, C, H/s, W/s): what the last layer sees."""
    deepest: Tensor
    """(N, D, h, w): the end of the encoder."""


class Predictor(nn.Module):
    """Normalised grey levels (N, 1, H, W) to membrane logits. H and W divide by `stride_px`."""

    halo_px: int
    """Context beyond which nothing changes a block that lies on the pooling grid."""
    stride_px = 16
    block_px = 512
    """The side of the largest block whose activations fit a thread's share of memory."""
    tile_px: tuple[int, int] | None = None
    """The one input size that it takes, if there is only one."""
    has_batch_norm = True

    def deepest(self, grey: Tensor) -> Tensor:
        """The features at the end of the encoder."""
        raise NotImplementedError


class Network(Predictor):
    """A predictor that can be trained."""

    default_width: ClassVar[int]
    deepest_px: ClassVar[int] = 16
    """The pixels along one position of the deepest features."""

    is_light: bool
    """Like the default network, whose training step takes as long as preparing its batch."""
    grey_mean: Tensor
    grey_std: Tensor

    def __init__(self, features: int, shuffle: int) -> None:
        super().__init__()
        self.shuffle = shuffle
        self.head = nn.Conv2d(features, shuffle**2, 1)
        floats_per_pixel = features / shuffle**2
        self.is_light = floats_per_pixel <= 2
        self.block_px = 2048 if self.is_light else 1024 if floats_per_pixel <= 16 else 512
        # Stored with the weights, because an imported network brings its own input scale.
        self.register_buffer("grey_mean", torch.tensor(GREY_MEAN))
        self.register_buffer("grey_std", torch.tensor(GREY_STD))

    def encode(self, x: Tensor) -> list[Tensor]:
        """Each level's features, finest first."""
        raise NotImplementedError

    def decode(self, levels: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def _levels(self, grey: Tensor) -> list[Tensor]:
        return self.encode((grey - self.grey_mean) / self.grey_std)

    def deepest(self, grey: Tensor) -> Tensor:
        return self._levels(grey)[-1]

    def activations(self, grey: Tensor) -> Activations:
        levels = self._levels(grey)
        features = self.decode(levels)
        return Activations(self.head(features), features, levels[-1])

    def forward(self, grey: Tensor) -> Tensor:
        """One logit per pixel, (N, 1, H, W)."""
        return F.pixel_shuffle(self.activations(grey).logits, self.shuffle)


def conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Convolution, batch norm and ReLU. An even kernel is centred on its stride's pixels."""
    padding = dilation * (kernel // 2) if kernel % 2 else (kernel - stride) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def stages(x: Tensor, modules: nn.ModuleList) -> list[Tensor]:
    """The output of each module, applied one after another."""
    return [x := module(x) for module in modules]


class AddingDecoder(nn.Module):
    """Per level: narrow by 1×1, repeat pixels, add the skip, and mix with one 3×3."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(map(conv, widths[1:], widths, [1] * len(widths)))
        self.mix = nn.ModuleList(conv(width, width) for width in widths[:-1])

    def forward(self, levels: list[Tensor]) -> Tensor:
        x = levels[-1]
        for i in reversed(range(len(self.mix))):
            x = self.mix[i](F.interpolate(self.narrow[i](x), scale_factor=2.0) + levels[i])
        return x
