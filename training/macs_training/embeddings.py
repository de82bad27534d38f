"""φ(x), the global maximum of a network's deepest features, for comparing domains."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from macs_deploy.core.types import Array, Bytes
from macs_training.crops import Pool
from macs_training.networks import Network
from macs_training.windows import as_batch, sample_windows

PATCH_PX = 128
DOMAIN_WINDOWS = 64

Features = Callable[[Bytes], Array]
"""An image to its deepest features, (D, h, w)."""


def network_features(network: Network) -> Features:
    @torch.no_grad()
    def features(grey: Bytes) -> Array:
        return network.activations(as_batch(grey)).deepest[0].numpy()

    return features


def embed(features: Features, images: Iterable[Bytes]) -> Array:
    """One row per 128 px patch. A maximum grows with the area, so all patches have one size."""
    rows = []
    for image in images:
        image = np.pad(image, [(0, max(0, PATCH_PX - n)) for n in image.shape], mode="symmetric")
        patches = np.lib.stride_tricks.sliding_window_view(image, (PATCH_PX, PATCH_PX))
        for patch in patches[::PATCH_PX, ::PATCH_PX].reshape(-1, PATCH_PX, PATCH_PX):
            rows.append(features(patch).max((1, 2)))
    return np.array(rows, np.float32)


def embed_domain(features: Features, pools: Sequence[Pool]) -> Array:
    return embed(features, (window.grey for window in sample_windows(pools, DOMAIN_WINDOWS)))
