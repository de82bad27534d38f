"""The weighted ensemble as one module, and its members to and from a model folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from macs_core.errors import require
from macs_core.models.folder import WEIGHTS, Model, write_arrays
from macs_core.models.graph import PROBABILITY, tile_grid
from macs_core.models.manifest import Manifest, MemberSpec
from macs_export.foreign import Foreign, logit
from macs_export.fused import Fused, head_outputs, to_bytes
from macs_training.networks.base import Predictor
from macs_training.networks.members import Member
from macs_training.networks.weights import has_network, load_member, load_weights


class Ensemble(nn.Module):
    """P(x) = Σ αᵢ sigmoid(Fᵢ(x)). With no Laplace head, it scores by entropy."""

    def __init__(self, members: Sequence[Member], weights: Sequence[float]) -> None:
        super().__init__()
        self.members, self.weights = nn.ModuleList(members), list(weights)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        grey = pixels.float()
        first, *others = (
            w * member(grey) for w, member in zip(self.weights, self.members, strict=True)
        )
        p = sum(others, first)
        # Straight from p, so that predicting takes no logarithm.
        return head_outputs(logit(p), shuffle=1) | {PROBABILITY: to_bytes(p, shuffle=1)}


def save_ensemble(folder: Path, manifest: Manifest, members: Sequence[Member]) -> Ensemble:
    """`manifest.members` names them. The folder is whole without the sources' own folders."""
    for number, (member, spec) in enumerate(zip(members, manifest.members, strict=True)):
        spec.factor = member.resampling
        if isinstance(member.source, Foreign):
            spec.foreign = member.source.spec
            shutil.copyfile(member.source.path, folder / _graph_name(number))
    ensemble = Ensemble(members, [spec.weight for spec in manifest.members])
    write_arrays(
        folder / WEIGHTS, {name: value.numpy() for name, value in ensemble.state_dict().items()}
    )

    manifest.halo_px = max(member.halo_px for member in members)
    manifest.stride_px = max(member.stride_px for member in members)
    manifest.block_px = max(
        512, min(int(m.source.block_px * min(m.resampling, 1)) for m in members)
    )
    if tiles := {member.source.tile_px for member in members if member.source.tile_px}:
        manifest.tile_px = tile = tiles.pop()
        require(
            not tiles and not any(n % manifest.stride_px for n in tile),
            "The sources need different fixed input sizes, so one graph cannot hold them all. "
            "Distil each import into a student first, and use those as the sources.",
        )
        manifest.stride_px, margins = tile_grid(tile)
        manifest.halo_px = max(
            n - manifest.stride_px - m for n, m in zip(tile, margins, strict=True)
        )
    return ensemble.eval()


def load_module(model: Model) -> Fused | Ensemble:
    """The very module that the model's graphs were traced from."""
    if has_network(model):
        return Fused(*load_weights(model))
    specs = model.manifest.members
    members = [Member(_source(model, n, spec), spec.factor) for n, spec in enumerate(specs)]
    return Ensemble(members, [spec.weight for spec in specs]).eval()


def load_source(model: Model) -> Predictor:
    require(
        model.manifest.kind != "ensemble",
        f"{model.path} is an ensemble, and cannot be a source. Give its sources, or its student.",
    )
    if has_network(model):
        return load_weights(model)[0]
    return _source(model, 0, model.manifest.members[0])


def _source(model: Model, number: int, spec: MemberSpec) -> Predictor:
    if spec.foreign:
        return Foreign(model.file(_graph_name(number)), spec.foreign)
    return load_member(model, number)


def _graph_name(number: int) -> str:
    return f"member-{number}.onnx"
