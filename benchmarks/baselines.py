"""Annotation rounds as published, as NeuroADDA does them, and from scratch. All in PyTorch."""

import numpy as np
import torch
from torch.nn import functional as F

from macs_core.box import Box
from macs_core.grid import pad_to
from macs_export.fused import Fused
from macs_serving.segmentation.metrics import measure
from macs_training.data.windows import as_batch
from macs_training.losses import segmentation_loss
from macs_training.networks.laplace import entropy
from macs_training.networks.members import Member

EPOCHS, BATCH, LEARNING_RATE = 5, 4, 1e-4
DROPOUT, PASSES = 0.2, 5


def laplace_score(network, fits):
    """u for each 16 px. As published, the Hessian is never fitted again."""

    def score(grey):
        outputs = Fused(network, fits)(torch.tensor(grey)[None, None])
        return outputs["entropy"] + outputs["variance"] / 2

    return score


def dropout_score(network, passes=PASSES):
    """The entropy of the mean of several passes, with dropout on the deepest features."""

    def score(grey):
        total = 0
        for _ in range(passes):
            *skips, deepest = network.encode(
                (as_batch(grey) - network.grey_mean) / network.grey_std
            )
            total = (
                total
                + network.head(network.decode([*skips, F.dropout2d(deepest, DROPOUT)])).sigmoid()
            )
        nats = entropy(torch.logit(total / passes, eps=1e-6))
        return F.avg_pool2d(nats, 16 // network.shuffle).mean(1, keepdim=True)

    return score


def random_score(grey):
    return torch.rand(1, 1, len(grey) // 16, grey.shape[1] // 16)


def published_rounds(network, score, train, test, totals, patch, seed):
    """Each round takes the top patches at half a patch's stride, and trains on all so far."""
    torch.manual_seed(seed)
    greys, labels = (
        [pad_to(getattr(s, name), patch // 2) for s in train] for name in ("grey", "label")
    )
    chosen, rows = [], []
    for total in totals:
        with torch.no_grad():
            means = [
                F.avg_pool2d(score(grey), patch // 16, patch // 32)[0, 0].numpy() for grey in greys
            ]
        ranked = sorted(
            ((-m[r, c], z, r, c) for z, m in enumerate(means) for r, c in np.ndindex(m.shape))
        )
        boxes = (
            Box.at((z, r * patch // 2, c * patch // 2), (1, patch, patch)) for _, z, r, c in ranked
        )
        taken = set(chosen)
        chosen += [box for box in boxes if box not in taken][: total - len(chosen)]
        x, y = (
            torch.cat([as_batch(a[box.z.start][box.slices[1:]]) for box in chosen])
            for a in (greys, labels)
        )

        optimiser = torch.optim.Adam(network.train().parameters(), LEARNING_RATE)
        network.to(memory_format=torch.channels_last)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(x)).split(BATCH):
                optimiser.zero_grad()
                segmentation_loss(
                    network(x[batch]), y[batch] / 255, torch.ones_like(y[batch])
                ).backward()
                optimiser.step()
        member = Member(network.eval())
        result = measure((member.predict_bytes(section.grey), section.label) for section in test)
        rows.append({"patches": len(chosen), **result})
    return rows
