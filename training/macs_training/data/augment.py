"""Changes of appearance that cover what differs between labs: blur, contrast and noise texture."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from macs_core.types import GREY_MEAN, GREY_STD


@dataclass(frozen=True)
class Augmentation:
    """Upper limits of each change. Amplitudes are in standard deviations of the tissue."""

    blur_px: float = 1.5
    sharpen: float = 1.5
    noise: float = 0.9
    grain_px: float = 1.6
    stain: float = 0.35
    curve: float = 0.2
    contrast: float = 0.3
    brightness: float = 0.35


def augment(grey: Tensor, limits: Augmentation, generator: torch.Generator) -> Tensor:
    """Give each crop of `grey` (N, 1, H, W) its own appearance, and normalise it again."""

    def draw(low: float, high: float, chance: float = 1.0) -> Tensor:
        value, dice = torch.rand(2, len(grey), 1, 1, 1, generator=generator, device=grey.device)
        return torch.where(dice < chance, low + (high - low) * value, 0.0)

    def noise(*size: int) -> Tensor:
        return torch.randn(len(grey), 1, *size, generator=generator, device=grey.device)

    size = grey.shape[2:]
    x = (grey - GREY_MEAN) / GREY_STD
    mean, std = _moments(x)

    # One blurred copy serves both ways: moving towards it blurs, moving away sharpens.
    towards = torch.where(draw(0, 1) < 0.5, draw(1, 1, 0.6), -draw(0, limits.sharpen, 0.6))
    x = torch.lerp(x, _blur(x, draw(0.3, 1) * limits.blur_px), towards)
    x.addcmul_(x.clamp(-2.5, 2.5).square_(), draw(-limits.curve, limits.curve))
    x += F.interpolate(noise(5, 5) * draw(0, limits.stain), size, mode="bilinear")

    white = noise(*size)
    grain = _blur(white.flip(2, 3), draw(0.3, 1) * limits.grain_px)
    x.addcmul_(white, draw(0, limits.noise, 0.7))
    x.addcmul_(grain, draw(0, 0.7 * limits.noise, 0.7) / _moments(grain)[1])

    # A real noisy volume is normalised with its noise, so the crop's own moments come back.
    new_mean, new_std = _moments(x)
    contrast = draw(-limits.contrast, limits.contrast).exp() * GREY_STD
    gain = contrast * (std + 0.3) / (new_std + 0.3)
    level = GREY_MEAN + mean * contrast + draw(-limits.brightness, limits.brightness) * GREY_STD
    return x.sub_(new_mean).mul_(gain).add_(level).clamp_(0, 255)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean((2, 3), keepdim=True)
    return mean, (x - mean).square().mean((2, 3), keepdim=True).sqrt()


def _blur(x: Tensor, sigma_px: Tensor) -> Tensor:
    """A Gaussian blur of square crops with one sigma each, as two matrix products."""
    position = torch.arange(x.shape[-1], device=x.device)
    distance = (position[:, None] - position) / sigma_px.clamp_min(0.05)
    # The clamp keeps denormal numbers, which are slow, out of the tails.
    kernel = torch.softmax(-0.5 * distance.square().clamp_max(60), dim=-1)
    return kernel @ x @ kernel.mT
