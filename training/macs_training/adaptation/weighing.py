"""Judges each source against a target that has no labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macs_core.types import Array, Bytes, Mask
from macs_training.adaptation.mmd import PUBLISHED_TEMPERATURE, solve_weights, squared_mmd
from macs_training.networks.base import Predictor
from macs_training.networks.members import Member

METHODS = ("default", "macs", "equal")
TARGET_PATCHES = 128
CHECK_WINDOWS = 6
NEGLIGIBLE = 0.02
"""A source with less weight moves the probability by at most 0.02, so it is not run."""
FAR = 0.2
"""A squared MMD beyond this, from every source, earns a warning."""


@dataclass(frozen=True)
class Verdict:
    member: Member
    distance: float
    fault: str | None
    """Why the source is of no use on this target, if so."""


def judge(
    source: Predictor,
    own: Array,
    resamplings: Sequence[float],
    target: Sequence[Bytes],
    adapt: bool,
) -> Verdict:
    """Of `factors`, take the one at which the target is most like the source's `own` domain."""
    members = [Member(source, resampling) for resampling in resamplings]
    distances = [squared_mmd(own, member.embed(target, TARGET_PATCHES)) for member in members]
    member = members[int(np.argmin(distances))]
    if not adapt:
        return Verdict(member, min(distances), None)
    # After the distance, because new statistics would make any domain look like its own.
    member = member.with_statistics_of(target)
    return Verdict(member, min(distances), _fault(member, target[:CHECK_WINDOWS]))


def _fault(member: Member, images: Sequence[Bytes]) -> str | None:
    """Why a source is useless, if so. Its distance cannot tell: a network that has learnt nothing
    sees all domains alike, and so would seem the nearest."""
    maps = [member.predict(image[:256, :256]) for image in images]
    p = np.concatenate([m.ravel() for m in maps])
    grey = np.concatenate(
        [i[: len(m), : m.shape[1]].ravel() for i, m in zip(images, maps, strict=True)]
    )
    share = (p > 0.5).mean()
    if not 0.005 < share < 0.7:
        return f"it calls {share:.0%} of the pixels membrane"
    if p.std() < 0.12:
        return "it is undecided everywhere"
    if grey[p > 0.5].mean() > grey.mean() - 0.1 * grey.std():
        return "what it calls membrane is no darker than the rest"
    return None


def weights_for(verdicts: Sequence[Verdict], caps: Array, method: str) -> Array:
    """Negligible weights become exactly 0, so that their sources need not run."""
    distances = np.array([verdict.distance * (method != "equal") for verdict in verdicts])
    usable = np.array([verdict.fault is None for verdict in verdicts])
    temperature = PUBLISHED_TEMPERATURE if method == "macs" else distances[usable].mean() / 2
    caps = caps * usable
    weights = solve_weights(distances, temperature, caps)
    kept = caps * (weights >= min(NEGLIGIBLE, weights.max() / 2))
    return solve_weights(distances, temperature, kept) if kept.sum() >= 1 else weights


def leep(probability: Array, is_membrane: Mask) -> float:
    """The mean of log Σ_c P(y|c) θ_c(x), with θ = (1 − p, p) and P(y|c) from the same pixels."""
    theta = np.stack([1 - probability, probability], axis=-1).astype(np.float64)
    joint = np.stack([theta[~is_membrane].sum(0), theta[is_membrane].sum(0)])
    conditional = joint / joint.sum(0).clip(1e-12)
    return float(np.log((conditional[is_membrane.astype(int)] * theta).sum(-1).clip(1e-12)).mean())
