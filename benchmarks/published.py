"""The published way to score: each 256 px patch at stride 128 alone, in eager float32."""

import time

import numpy as np
import torch
from torch.nn import functional as F

from macs_training.networks import build

PATCH, STRIDE = 256, 128


def patches(section):
    windows = np.lib.stride_tricks.sliding_window_view(section, (PATCH, PATCH))
    return windows[::STRIDE, ::STRIDE].reshape(-1, PATCH, PATCH)


@torch.no_grad()
def published_rate(section, sample: int = 12, device: str = "cpu") -> float:
    """Mpx of volume per second, from a sample of the section's patches.

    The weights are random, which does not change the time. Start-up, reading and the Hessian's
    fit are left out, in the baseline's favour.
    """
    network = build("unet").to(device).eval()
    hessian = torch.ones(1, network.head.in_channels, 1, 1, device=device)
    everything, times = patches(section), []
    for patch in everything[: sample + 1]:
        start = time.perf_counter()
        logits, features, _ = network.activations(
            torch.tensor(patch).to(device).float()[None, None]
        )
        nats = F.softplus(logits) - logits * logits.sigmoid()
        (nats + (features**2 / hessian).sum(1, keepdim=True) / 2).mean().item()
        times.append(time.perf_counter() - start)
    return section.size / 1e6 / (np.median(times[1:]) * len(everything))
