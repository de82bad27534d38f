"""Reads all the labels of one source: a folder's files, a label volume or a dataset."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from macs_core.errors import MacsError, require
from macs_core.labels import unpainted
from macs_core.labels.checks import check_label
from macs_core.labels.encoding import MEMBRANE_PX, SAY_HOW, Encoding, Role, as_label
from macs_core.labels.evidence import Evidence, grown
from macs_core.labels.inference import Sample, infer_encoding
from macs_core.labels.inks import BLACK, BLURRED, GREY, TRANSPARENT, WHITE, Painting, find_inks
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import MEMBRANE, NOT_JUDGED, Array, Bytes, Mask

EMPTY_SHARE = 0.02
"""A file that is all 0 may never have been painted. It counts if no more than this is proposed."""
ONE_CELL_SHARE = 0.1
"""The same for a patch that was painted as one cell. Ordinary tissue is 15–35% membrane."""


@dataclass(frozen=True)
class Source:
    """How the labels of one source came about."""

    stated: Encoding | None = None
    on_canvas: bool = False
    """They are parts of a label volume, which began as all zeros."""
    complete: bool = False
    """They are a dataset's, and so have no unpainted parts."""
    width_px: float | None = None
    """Of the membrane between neuron ids. By default, 4 model pixels."""


@dataclass
class Reading:
    label: Bytes | None = None
    """255 membrane, 0 not, 128 not judged. None if there is a problem."""
    encoding: str = ""
    notes: list[str] = field(default_factory=list)
    problem: str = ""
    """Why it is refused, and the remedy. This goes on from the label's name."""


def read_labels(saved: Sequence[tuple[Array, Evidence]], source: Source) -> list[Reading]:
    """Each array is (y, x) or (y, x, channel), in its stored values."""
    readings = [Reading() for _ in saved]
    groups: defaultdict[bool, dict[int, Sample]] = defaultdict(dict)
    for number, (values, evidence) in enumerate(saved):
        try:
            require(
                values.shape[:2] == evidence.grey.shape,
                f"has the shape {values.shape}, but its image has {evidence.grey.shape}.",
            )
            painting = find_inks(values, evidence.grey)
        except MacsError as error:
            readings[number].problem = str(error)
        else:
            # Masks and numbered classes cannot be one encoding, so each kind is settled by itself.
            groups[WHITE in painting.names][number] = painting, evidence
    _join_blanks(groups)
    for samples in groups.values():
        shared = source.stated or _inferred(list(samples.values()), source)
        read = partial(_read, encoding=shared, source=source)
        results = ordered_map(read, samples.values(), usable_cores())
        for (number, sample), reading in zip(samples.items(), results, strict=True):
            readings[number] = reading
            if reading.problem and not source.stated and len(samples) > 1:
                readings[number] = _read_alone(sample, shared, source) or reading
    return readings


def _join_blanks(groups: defaultdict[bool, dict[int, Sample]]) -> None:
    """A label that is all 0 is of either kind. It goes with the masks, if there are any."""
    for number, (painting, _) in list(groups[False].items()) if groups[True] else []:
        if painting.names == [BLACK]:
            groups[True][number] = groups[False].pop(number)
    for kind in [kind for kind, samples in groups.items() if not samples]:
        del groups[kind]


def _inferred(samples: list[Sample], source: Source) -> Encoding | MacsError:
    try:
        return infer_encoding(samples, source.complete)
    except MacsError as error:
        return error


def _read_alone(sample: Sample, shared: Encoding | MacsError, source: Source) -> Reading | None:
    """Several annotators may share a folder. The odd file out must be unmistakable by itself."""
    own = _inferred([sample], source)
    reading = _read(sample, own, source)
    if reading.label is None or not {0, MEMBRANE} <= set(np.unique(reading.label).tolist()):
        return None
    if isinstance(shared, Encoding):
        reading.notes.append("It is encoded differently from the other labels beside it.")
    return reading


def _read(sample: Sample, encoding: Encoding | MacsError, source: Source) -> Reading:
    if isinstance(encoding, MacsError):
        return Reading(problem=str(encoding))
    painting, evidence = sample
    width_px = source.width_px or MEMBRANE_PX * evidence.resampling
    label = encoding.apply(painting, evidence, width_px, source.complete)
    reading = Reading(label, str(_for_inks_of(painting, encoding)))
    if not source.complete:
        reading.label = label = _without_unpainted(label, sample, encoding, source, reading.notes)
    unnamed = (
        not encoding.ids and np.any([encoding.where(painting, role) for role in Role], axis=0) == 0
    )
    if (
        encoding.stated
        and not (label == MEMBRANE).any()
        and np.any(unnamed & ~painting.where(GREY, BLURRED, TRANSPARENT))
    ):
        held = ", ".join(painting.names[i] for i in np.unique(painting.index)[:8])
        return Reading(problem=f"holds {held}, and --encoding calls none of them membrane.")
    try:
        check_label(_with_rims(label, evidence) if encoding.ids else label, evidence)
        if not (label == MEMBRANE).any():
            _require_no_lines(label == 0, evidence)
    except MacsError as error:
        if not encoding.stated:
            return Reading(problem=str(error))
        reading.notes.append(f"It is read as stated, but it {str(error).removesuffix(SAY_HOW)}")
    return reading


def _for_inks_of(painting: Painting, encoding: Encoding) -> Encoding:
    present = {painting.names[i] for i in np.flatnonzero(np.bincount(painting.index.ravel()))}
    roles = {i: r for i, r in encoding.roles.items() if encoding.name_in(painting, i) in present}
    return replace(encoding, roles=roles)


def _with_rims(label: Bytes, evidence: Evidence) -> Bytes:
    """To check painted neurons by: a membrane should run around each, though it is not learnt."""
    other = label == 0
    return as_label((label == MEMBRANE) | (grown(other, evidence.px(2)) & ~other), other)


def _require_no_lines(other: Mask, evidence: Evidence) -> None:
    """An encoding that finds no membrane may have taken the membranes for something else."""
    lines = other & ~evidence.wide(other)
    require(
        lines.mean() < 0.08 or evidence.darkness[lines].mean() < 0.4,
        f"marks the dark lines of its image as not membrane.{SAY_HOW}",
    )


def _without_unpainted(
    label: Bytes, sample: Sample, encoding: Encoding, source: Source, notes: list[str]
) -> Bytes:
    painting, evidence = sample
    membrane, other = label == MEMBRANE, label == 0
    if painting.where(BLACK).all() and not (encoding.stated and other.any()):
        sees_nothing = evidence.proposal is not None and evidence.proposal.mean() < EMPTY_SHARE
        counts = sees_nothing and not source.on_canvas
        return np.full_like(label, 0 if counts else NOT_JUDGED)

    if encoding.roles.get(BLACK) == Role.MEMBRANE and not encoding.stated:
        membrane &= ~unpainted.unlike_membrane(membrane, evidence)
    says_where = ((label == NOT_JUDGED) & ~painting.where(BLURRED)).mean() > 0.005
    zero_is_other = encoding.roles.get(BLACK) == Role.OTHER
    if not other.any():
        other = unpainted.outlined(encoding.where(painting, Role.CANVAS), membrane, evidence)
    elif encoding.stated:
        pass
    elif not membrane.any():
        if other.mean() > 0.5 and evidence.missed(membrane)[other].mean() > ONE_CELL_SHARE:
            notes.append(
                "It marks no membrane where the model sees many, so it is left out. If it does lie "
                "inside one cell, state its meaning with --encoding."
            )
            other = np.zeros_like(other)
    elif not says_where and zero_is_other and source.on_canvas:
        other = unpainted.outlined(other, membrane, evidence)
    elif not says_where and not encoding.ids and not source.on_canvas:
        if (stopped := unpainted.abandoned(other, membrane, evidence)).any():
            notes.append(
                f"{stopped.mean():.0%} of it looks unfinished, and is not judged. If it is "
                "finished, state its meaning with --encoding."
            )
        other &= ~stopped
    return as_label(membrane, other)
