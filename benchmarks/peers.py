"""The job of `score`, from a TIFF file to ranked patches, as a user of PyTorch or MONAI writes it.

Each peer runs the model's own network and Laplace head. None checks for blank areas, and none
writes crops or a report. Run as a program, it prints how long its sections took.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import tifffile
import torch
from torch.nn import functional as F

from macs_core.models.folder import open_model
from macs_core.types import GREY_MEAN, GREY_STD
from macs_training.networks.laplace import LaplaceHead
from macs_training.networks.weights import load_weights

PEERS = ("eager", "autocast", "monai", "monai-autocast", "monai-tuned")


class Scorer(torch.nn.Module):
    """Grey levels to u, with one value for each 16 px or, for MONAI's defaults, for each pixel."""

    def __init__(self, model, pooled):
        super().__init__()
        self.network, fits = load_weights(open_model(model))
        self.laplace, self.pooled = LaplaceHead(fits.hessian), pooled

    def forward(self, grey):
        logits, features, _ = self.network.activations(grey)
        with torch.autocast(grey.device.type, enabled=False):
            logits, squares, shuffle = logits.float(), features.float() ** 2, self.network.shuffle
            nats = F.softplus(logits) - logits * logits.sigmoid()
            if not self.pooled:
                return F.pixel_shuffle(nats + self.laplace(squares) / 2, shuffle)
            nats, squares = (F.avg_pool2d(values, 16 // shuffle) for values in (nats, squares))
            return (nats + self.laplace(squares) / 2).mean(1, keepdim=True)


def open_peer(name, model, device, window):
    """From a normalised section to u."""
    scorer = Scorer(model, pooled=name != "monai").to(device).eval()
    if name == "eager":
        return scorer
    if name == "autocast":
        return torch.autocast(device)(scorer.to(memory_format=torch.channels_last))

    from monai.inferers import SlidingWindowInferer

    if name == "monai":
        return lambda grey: SlidingWindowInferer(256)(grey, scorer)
    torch._inductor.config.freezing = True
    scorer.to(memory_format=torch.channels_last)
    fast = torch.compile(scorer) if name == "monai-tuned" else scorer
    half = device == "cuda" or torch.cpu._is_avx512_bf16_supported()  # Emulated, it is slower.
    # No overlap, in the peer's favour: its windows' edges see no neighbours.
    inferer = SlidingWindowInferer(window, overlap=0)
    return torch.autocast(device, enabled=half)(lambda grey: inferer(grey, fast))


def peer_seconds(name, volume, model, sections, sample, *options, limit_s=None) -> float:
    """The whole command on a sample of the sections, plus its median time for each of the rest."""

    def run(count):
        start = time.perf_counter()
        line = [sys.executable, __file__, name, volume, "--model", model, "--sections", count]
        output = subprocess.check_output(list(map(str, [*line, *options])), timeout=limit_s)
        return time.perf_counter() - start, json.loads(output)["seconds"]

    if name == "monai-tuned":  # Fills the compiler's cache, in the peer's favour.
        run(1)
    spent, each = run(sample := min(sample, sections))
    return spent + statistics.median(each[1:]) * (sections - sample)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("volume")
    parser.add_argument("--model", default="general")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--window", type=int, default=1024, help="for monai-tuned")
    parser.add_argument("--sections", type=int, help="only the first so many")
    a = parser.parse_args()
    peer, scores, seconds = open_peer(a.peer, a.model, a.device, a.window), [], []
    with tifffile.TiffFile(a.volume) as tiff:
        for page in tiff.pages[: a.sections]:
            start = time.perf_counter()
            grey = torch.from_numpy(page.asarray()).to(a.device).float()[None, None]
            sample = grey[..., ::16, ::16]
            u = peer(grey.sub_(sample.mean()).mul_(GREY_STD / sample.std()).add_(GREY_MEAN))
            quadrant = 128 * u.shape[-1] // grey.shape[-1]
            scores.append(F.avg_pool2d(F.avg_pool2d(u, quadrant), 2, 1).flatten().cpu())
            seconds.append(time.perf_counter() - start)
    ranking = torch.cat(scores).argsort(descending=True)[:50]
    print(json.dumps({"ranking": ranking.tolist(), "seconds": seconds}))


if __name__ == "__main__":
    main()
