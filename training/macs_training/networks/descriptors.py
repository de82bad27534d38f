"""What a network's deepest features say about a piece of tissue."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from macs_core.models.graph import DESCRIPTOR_SIZE
from macs_core.preprocessing.sampling import GRID_PX
from macs_core.types import Bytes
from macs_training.data.windows import as_batch
from macs_training.networks import Network


@torch.no_grad()
def fit_components(network: Network, images: Iterable[Bytes]) -> Tensor:
    """(8, D): the directions in which the mean features of small patches differ most."""
    deepest = (network.deepest(as_batch(image)) for image in images)
    means = torch.cat(
        [F.avg_pool2d(d, GRID_PX // network.deepest_px)[0].flatten(1) for d in deepest], 1
    )
    directions = torch.linalg.svd(means.T - means.mean(1), full_matrices=False).Vh[:DESCRIPTOR_SIZE]
    return F.pad(directions, (0, 0, 0, DESCRIPTOR_SIZE - len(directions)))


class DescriptorHead(nn.Module):
    """Eight numbers a position are few enough to keep for a whole volume, unlike the features."""

    weight: Tensor

    def __init__(self, components: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", components[:, :, None, None].contiguous())

    def forward(self, deepest: Tensor) -> Tensor:
        return F.conv2d(deepest, self.weight)
