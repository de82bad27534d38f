"""A U-Net's state dict, as the MACS authors' code saves it."""

import pickle
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from macs_core.errors import MacsError, explained, require
from macs_export.importing.inputs import Affine
from macs_training.networks import Network, build

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
LEVELS = 4
FIRST = "downs.0.net.0.weight"


def read_state_dict(path: Path) -> dict[str, Tensor]:
    with explained(f"Cannot read {path}"):
        try:
            state = (
                safetensors.torch.load_file(path)
                if path.suffix == ".safetensors"
                else torch.load(path, map_location="cpu", weights_only=True)
            )
        except pickle.UnpicklingError as error:
            raise MacsError(
                f"{path} is damaged, or holds Python objects, whose loading could run code. "
                "Save model.state_dict() instead, or export the model to ONNX."
            ) from error
        for wrapper in ("state_dict", "model_state_dict", "model"):
            state = state.get(wrapper, state)
        prefix = next((key.removesuffix(FIRST) for key in state if key.endswith(FIRST)), "")
    require(
        prefix + FIRST in state,
        f"{path} is not the MACS U-Net: it has no {FIRST}. Export other networks to ONNX.",
    )
    return {
        key.removeprefix(prefix): value.float()
        for key, value in state.items()
        if key.startswith(prefix)
    }


def to_network(state: dict[str, Tensor], scale: Affine, channel: int | None, path: Path) -> Network:
    """Our U-Net with the same logits. Of two outputs, `channel` is the membrane's."""
    first = state[FIRST]
    network, ours = build("unet", len(first)), {}
    doubles = {"downs.0": "encoder.0", "bottleneck": f"encoder.{LEVELS}.1"}
    doubles |= {f"downs.{i}": f"encoder.{i}.1" for i in range(1, LEVELS)}
    doubles |= {f"ups.{2 * i + 1}": f"mix.{LEVELS - 1 - i}" for i in range(LEVELS)}
    require(
        np.ptp(scale.gain) == np.ptp(scale.offset) == 0,
        "For a scaling that differs by colour, import ONNX.",
    )
    with explained(f"{path} is not the MACS U-Net of {LEVELS} levels that double in width"):
        for theirs, name in doubles.items():
            for half in (0, 1):
                conv, norm = (f"{theirs}.net.{3 * half + i}" for i in (0, 1))
                ours[f"{name}.{half}.0.weight"] = state[f"{conv}.weight"]
                for part in (
                    "weight",
                    "bias",
                    "running_mean",
                    "running_var",
                    "num_batches_tracked",
                ):
                    ours[f"{name}.{half}.1.{part}"] = state[f"{norm}.{part}"].clone()
                # Our convolutions have no bias: batch norm subtracts it again.
                ours[f"{name}.{half}.1.running_mean"] -= state.get(f"{conv}.bias", 0)
        ours["encoder.0.0.0.weight"] = first.sum(1, keepdim=True)  # Equal colours are one grey.
        for part in ("weight", "bias"):
            for i in range(LEVELS):
                ours[f"grow.{LEVELS - 1 - i}.{part}"] = state[f"ups.{2 * i}.{part}"]
            head = state[f"final_conv.{part}"]
            require(len(head) <= 2, f"{path} has {len(head)} outputs; one or two can be imported.")
            ours[f"head.{part}"] = (
                head if len(head) == 1 else head.diff(dim=0) * (-1 if channel == 0 else 1)
            )
        ours["grey_std"] = torch.tensor(1 / scale.gain[0])
        ours["grey_mean"] = torch.tensor(-scale.offset[0] / scale.gain[0])
        network.load_state_dict(ours)
    return network.eval()
