"""Training losses. Targets are probabilities, and `weight` is 0 where a pixel was not judged."""

import torch
from torch import Tensor
from torch.nn import functional as F

FOCAL_ALPHA = 0.8
"""As in the paper."""


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp_min(1.0)


def segmentation_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """The paper's loss: BCE + Dice + focal, where focal = α (1 − exp(−BCE))² BCE."""
    bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    focal = FOCAL_ALPHA * (1 - torch.exp(-bce)).square() * bce
    p = logits.sigmoid() * weight
    dice = (2 * (p * target).sum() + 1) / (p.sum() + (target * weight).sum() + 1)
    return _mean(bce + focal, weight) + 1 - dice


def distillation_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """KL(teacher ‖ student) per pixel, less the teacher's entropy, which is constant."""
    return _mean(F.binary_cross_entropy_with_logits(logits, target, reduction="none"), weight)
