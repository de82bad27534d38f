"""φ(x), the global maximum of a network's deepest features, for comparing domains."""

from collections.abc import Iterable

import numpy as np
import torch

from macs_core.types import Array, Bytes
from macs_training.data.windows import as_batch
from macs_training.networks.base import Predictor

PATCH_PX = 128
DOMAIN_PATCHES = 256


@torch.no_grad()
def embed(source: Predictor, images: Iterable[Bytes], limit: int = DOMAIN_PATCHES) -> Array:
    """One row for each of at most `limit` patches, and at least two.

    A maximum grows with the area, so all of a source's patches have one size.
    """
    shape = source.tile_px or (max(PATCH_PX, source.stride_px),) * 2
    patches: list[Bytes] = []
    for image in images:
        image = np.pad(
            image,
            [(0, max(0, a - n)) for a, n in zip(shape, image.shape, strict=True)],
            "symmetric",
        )
        windows = np.lib.stride_tricks.sliding_window_view(image, shape)
        patches += [patch for row in windows[:: shape[0], :: shape[1]] for patch in row]
    patches += [patches[0][::-1].copy()] * (len(patches) == 1)
    picks = np.linspace(0, len(patches) - 1, min(limit, len(patches))).astype(int)
    rows = [source.deepest(as_batch(patches[i])).amax((2, 3)) for i in picks]
    return torch.cat(rows).numpy()
