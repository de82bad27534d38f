"""Last-layer Laplace uncertainty."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from macs_core.types import Bytes
from macs_training.data.windows import as_batch
from macs_training.networks import Network

PRIOR = 1.0
"""The prior precision. It bounds the variance along features that the fit never saw active."""
_LOG_SERIES = (0.848039, -0.31309, 0.404193, 0.313534, 0.500903, 0.999993)
"""−log(1 − q) / q for q up to ½, to within 1e-5. The highest power comes first."""


@torch.no_grad()
def fit_hessian(network: Network, images: Iterable[Bytes]) -> Tensor:
    """H_kj = prior + Σ p_k (1 − p_k) z_j², with one row per logit and the bias last."""
    head = network.head
    hessian = torch.full((head.out_channels, head.in_channels + 1), PRIOR, dtype=torch.float64)
    for image in images:
        logits, z, _ = network.activations(as_batch(image))
        squares = F.pad(z.square(), (0, 0, 0, 0, 0, 1), value=1.0)
        hessian += torch.einsum("nkhw,njhw->kj", logits.sigmoid() * (-logits).sigmoid(), squares)
    return hessian.float()


class LaplaceHead(nn.Module):
    """Logit variance under a diagonal Gaussian posterior over the last layer.

    var_k = Σ_j z_j² / H_kj, which is a 1×1 convolution over squared features.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, hessian: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", 1 / hessian[:, :-1, None, None])
        self.register_buffer("bias", 1 / hessian[:, -1])

    def forward(self, squared_features: Tensor) -> Tensor:
        return F.conv2d(squared_features, self.weight, self.bias)


def entropy(logits: Tensor) -> Tensor:
    """−p log p − (1 − p) log(1 − p) = q |f| − log(1 − q), with q = min(p, 1 − p).

    A polynomial stands in for the logarithm, so that runtimes fuse it all into one pass.
    """
    magnitude = logits.abs()
    if logits.is_cuda:  # PyTorch fuses nothing there, and its logarithm is as quick as a product.
        return torch.addcmul(F.softplus(below := -magnitude), below.sigmoid(), magnitude)
    q = (-magnitude).sigmoid()
    series = q * _LOG_SERIES[0]
    for coefficient in _LOG_SERIES[1:-1]:
        series = (series + coefficient) * q
    return (series + _LOG_SERIES[-1] + magnitude) * q
