"""A network's weights and what is fitted on top of them, to and from a model folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from macs_core.errors import explained, require
from macs_core.models.folder import WEIGHTS, Model, write_arrays
from macs_core.models.manifest import Manifest
from macs_core.types import Bytes
from macs_training.data.crops import Example
from macs_training.networks import ARCHITECTURES, Network, build
from macs_training.networks.descriptors import fit_components
from macs_training.networks.laplace import fit_hessian


class Fits(NamedTuple):
    """Both need images but no labels, and are fitted again whenever the weights change."""

    hessian: Tensor
    components: Tensor

    @classmethod
    def of(cls, network: Network, images: Sequence[Bytes]) -> Self:
        return cls(fit_hessian(network, images), fit_components(network, images))


class Trained(NamedTuple):
    """A network that is ready to be written as a model."""

    manifest: Manifest
    network: Network
    images: Sequence[Bytes]
    """Tissue to fit the Laplace head on, and to describe the network's domain by."""
    checks: Sequence[Example | Bytes] = ()
    """Other tissue, to check parity on."""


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


def load_member(ensemble: Model, number: int) -> Network:
    spec, prefix = ensemble.manifest.members[number], f"members.{number}.source."
    own = {
        k.removeprefix(prefix): v
        for k, v in ensemble.arrays(WEIGHTS).items()
        if k.startswith(prefix)
    }
    network = build(spec.architecture, spec.width)
    with explained(f"The model {ensemble.path} is damaged"):
        network.load_state_dict({name: torch.tensor(value) for name, value in own.items()})
    return network.eval()
