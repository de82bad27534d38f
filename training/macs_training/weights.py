"""A network's weights and what is fitted on top of them, to and from a model folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from macs_deploy.core.errors import explained, require
from macs_deploy.core.model import WEIGHTS, Model, write_arrays
from macs_deploy.core.types import Bytes
from macs_training.descriptors import fit_components
from macs_training.laplace import fit_hessian
from macs_training.networks import ARCHITECTURES, Network, build


class Fits(NamedTuple):
    """Both need images but no labels, and are fitted again whenever the weights change."""

    hessian: Tensor
    components: Tensor

    @classmethod
    def of(cls, network: Network, images: Sequence[Bytes]) -> Self:
        return cls(fit_hessian(network, images), fit_components(network, images))


def save_weights(folder: Path, network: Network, fits: Fits) -> None:
    state = network.state_dict() | fits._asdict()
    write_arrays(folder / WEIGHTS, {name: value.numpy() for name, value in state.items()})


def has_network(model: Model) -> bool:
    return model.manifest.architecture in ARCHITECTURES


def load_weights(model: Model) -> tuple[Network, Fits]:
    require(
        has_network(model),
        f"{model.path} is an {model.manifest.kind} with no weights to train. "
        "Use it as the teacher of distill, and go on from that student.",
    )
    state = {name: torch.tensor(value) for name, value in model.arrays(WEIGHTS).items()}
    network = build(model.manifest.architecture, model.manifest.width)
    with explained(f"The model {model.path} is damaged"):
        fits = Fits(*map(state.pop, Fits._fields))
        network.load_state_dict(state)
    return network.eval(), fits
