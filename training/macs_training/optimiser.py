"""AdamW and, for the inner layers of a light network, Muon (Jordan et al., 2024).

Muon steps along the momentum with all its singular values set to about one, so rare directions
are learnt as quickly as common ones. In a wide network, that would cost as much as the gradient.

PyTorch's own classes are not used. Its Muon takes matrices only, and computes in bfloat16, which
most processors emulate. And any of them loads the compiler, which takes over a second.
"""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from macs_training.networks import Network

MUON_FACTOR = 5.0
"""Muon's learning rate over AdamW's. On `val`, twice this did as well."""
MOMENTUM = 0.9
ITERATIONS = 4
QUINTIC = (3.4445, -4.775, 2.0315)
"""Each iteration maps a singular value s to a s + b s³ + c s⁵, which draws it towards one."""


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton–Schulz iteration. Singular values that are not tiny end between 0.6 and 1.25."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = QUINTIC, torch.div(matrix, matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimiser:
    """All its state lies in tensors that stay in place, so a CUDA graph can replay a step."""

    def __init__(self, network: Network, weight_decay: float) -> None:
        """The caller sets `rate` before each step."""
        self._decay, head = weight_decay, network.head.weight
        self._inner: list[Tensor] = []
        self._others: list[Tensor] = []
        for weight in network.parameters():
            is_inner = network.is_light and weight.ndim == 4 and weight is not head
            (self._inner if is_inner else self._others).append(weight)
        self.rate = torch.zeros((), device=head.device)
        self._momenta = [torch.zeros_like(_as_matrix(weight)) for weight in self._inner]
        self._means, self._squares = (list(map(torch.zeros_like, self._others)) for _ in range(2))
        self._counts = [torch.zeros_like(self.rate) for _ in self._others]

    @property
    def state(self) -> list[Tensor]:
        return [*self._momenta, *self._means, *self._squares, *self._counts]

    @torch.no_grad()
    def step(self) -> None:
        gradients = list(map(_gradient, self._others))
        tensors = self._others, gradients, self._means, self._squares
        adamw(
            *tensors,
            [],
            self._counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
        rate = self.rate * MUON_FACTOR
        kept = 1 - rate * self._decay
        for weight, momentum in zip(self._inner, self._momenta, strict=True):
            gradient = _as_matrix(_gradient(weight))
            change = orthogonalised(gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM))
            ordered = weight.mul_(kept).permute(0, 2, 3, 1)
            ordered.addcmul_(change.reshape(ordered.shape), rate, value=-1)


def _gradient(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return weight.grad


def _as_matrix(kernel: Tensor) -> Tensor:
    """A row for each output channel, in the order in which channels-last weights lie in memory."""
    return kernel.permute(0, 2, 3, 1).flatten(1)
