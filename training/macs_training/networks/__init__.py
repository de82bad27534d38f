"""The architectures, by name."""

import torch

from macs_core.defaults import SEED
from macs_core.errors import require, require_choice
from macs_training.networks.base import Network
from macs_training.networks.compact import Compact, Slim
from macs_training.networks.deeplab import DeepLab
from macs_training.networks.resunet import ResUNet
from macs_training.networks.unet import UNet

__all__ = ["ARCHITECTURES", "Network", "build", "resolve_width"]

ARCHITECTURES: dict[str, type[Compact | UNet | ResUNet | DeepLab]] = {
    "slim": Slim,
    "compact": Compact,
    "unet": UNet,
    "resunet": ResUNet,
    "deeplab": DeepLab,
}
MAX_WIDTH = 128


def resolve_width(architecture: str, width: int | None) -> int:
    require_choice("--arch", architecture, ARCHITECTURES)
    width = ARCHITECTURES[architecture].default_width if width is None else width
    require(1 <= width <= MAX_WIDTH, f"--width is {width}, but must be from 1 to {MAX_WIDTH}.")
    return width


def build(architecture: str, width: int | None = None, seed: int = SEED) -> Network:
    """A network with fresh weights. `width` counts the channels of its first level."""
    width = resolve_width(architecture, width)
    with torch.random.fork_rng(devices=[]):  # The caller's own random numbers stay as they were.
        torch.default_generator.manual_seed(seed)
        return ARCHITECTURES[architecture](width)
