"""Works out what a source's inks mean, from where they lie in all of its images together.

The documented conventions stand unless the images contradict them. Any other meaning needs clear
evidence. The limits below come from the published masks of the five sets in `benchmarks/`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macs_core.errors import require
from macs_core.labels.encoding import SAY_HOW, Encoding, Role
from macs_core.labels.evidence import Evidence, grown
from macs_core.labels.inks import (
    BLACK,
    BLURRED,
    GREY,
    HUES,
    LARGEST_CODE,
    TRANSPARENT,
    WHITE,
    Painting,
)
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import GREY_MEAN, GREY_STD, Array

Sample = tuple[Painting, Evidence]

LEAST_PX = 20
"""An ink with fewer pixels is a slip of the hand, and is not judged."""
CLEARLY_MEMBRANE = 0.7
"""In `Evidence.darkness`. A wide area cannot be this much darker than its own surroundings."""
PAINT_MEMBRANE, PAINT_OTHER = "1", "2"
"""The segments to paint in a tool where 0 is the empty canvas."""


@dataclass(frozen=True)
class Ink:
    """Means over all the pixels of one ink."""

    pixels: float
    darkness: float
    proposed: float
    grey: float

    @property
    def may_be_membrane(self) -> bool:
        """Enough where a convention says so. Faint membranes that a model missed reach 0.3."""
        return self.darkness > 0.15 or self.proposed > 0.5

    @property
    def is_membrane(self) -> bool:
        return self.darkness > 0.4 or (self.darkness > 0.15 and self.proposed > 0.5)


def infer_encoding(samples: Sequence[Sample], complete: bool) -> Encoding:
    """A `MacsError` from here goes on from a file's name. `complete` labels have no canvas."""
    inks = _measure(samples)
    painted = [name for name in inks if name not in (BLACK, TRANSPARENT, BLURRED)]
    if len(painted) > 6:
        return _neurons_or_one_membrane(samples, inks, painted, complete)
    usual = BLACK if not painted and {BLACK, TRANSPARENT} <= set(inks) else _usual_membrane(painted)
    if usual and inks[usual].may_be_membrane and _is_thin_or_known(samples, usual, inks[usual]):
        return _around(usual, samples, inks, complete)
    if (
        BLACK not in inks
        and set(painted) <= {GREY, WHITE}
        and WHITE in painted
        and inks[WHITE].proposed < 0.5
    ):
        return Encoding({WHITE: Role.OTHER, GREY: Role.UNJUDGED})  # Black membranes, and none here.
    if (
        not usual
        and painted in ([], [GREY], [PAINT_OTHER])
        and not (BLACK in inks and inks[BLACK].is_membrane)
    ):
        for name in painted:
            require(not inks[name].is_membrane, _unclear(name, "lies on membranes"))
        return Encoding(
            {PAINT_OTHER: Role.OTHER, BLACK: Role.CANVAS}
            if painted == [PAINT_OTHER]
            else {BLACK: Role.OTHER, GREY: Role.UNJUDGED}
        )

    found = [
        name
        for name, ink in inks.items()
        if ink.is_membrane
        and name not in (TRANSPARENT, BLURRED)
        and _is_thin_or_known(samples, name, ink)
    ]
    main = max(found, key=lambda name: inks[name].pixels * inks[name].darkness, default=None)
    if main and WHITE in found and BLACK not in found:
        main = WHITE
    if main and main != BLACK and _holds_most_membrane(inks, main):
        return _around(main, samples, inks, complete)
    if main == BLACK and (WHITE in inks or len(painted) <= 1):
        return _around(BLACK, samples, inks, complete)
    if usual and not main and (_wide_share(samples, usual) < 0.4 or (complete and len(inks) == 2)):
        # No neurons, and so meant as a mask. The checks will say how it misses its image.
        return _around(usual, samples, inks, complete)
    for name in painted if len(painted) <= 2 else ():
        require(not inks[name].may_be_membrane, _unclear(name, "may be membrane or a dark neuron"))
    # Where neurons are outlined with 0, an ink that cuts across the outlines says "not judged".
    rims = {name: _share_of_rim(samples, name, BLACK) for name in painted}
    ignored = [name for name in painted if rims[name] < 0.55 and max(rims.values()) > 0.75]
    ignored += [GREY] * (WHITE in inks)
    return Encoding(dict.fromkeys(ignored, Role.UNJUDGED), ids=True)


def _usual_membrane(painted: list[str]) -> str | None:
    if WHITE in painted:
        return WHITE
    if PAINT_MEMBRANE in painted and set(painted) <= {PAINT_MEMBRANE, PAINT_OTHER, GREY}:
        return PAINT_MEMBRANE
    others = [name for name in painted if name != GREY]
    return others[0] if len(others) == 1 and others != [PAINT_OTHER] else None


def _neurons_or_one_membrane(
    samples: Sequence[Sample], inks: dict[str, Ink], painted: list[str], complete: bool
) -> Encoding:
    """Many values are neuron ids, though one of them may have been kept for the membranes."""
    main = max(painted, key=lambda name: inks[name].pixels * inks[name].darkness)
    if inks[main].is_membrane and _parts_the_others(samples, main):
        zero = Role.OTHER if complete else Role.UNJUDGED
        return Encoding(dict.fromkeys(painted, Role.OTHER) | {main: Role.MEMBRANE, BLACK: zero})
    return Encoding(ids=True)


def _parts_the_others(samples: Sequence[Sample], name: str) -> bool:
    """Dark glia wind between neurons as membranes do, but leave most of them touching."""
    along = total = 0
    for painting, _ in samples:
        painted, own = ~painting.where(BLACK, TRANSPARENT), painting.where(name)
        border = (np.diff(painting.index) != 0) & painted[:, 1:] & painted[:, :-1]
        along += int((border & (own[:, 1:] | own[:, :-1])).sum())
        total += int(border.sum())
    outlined_by_zero = sum(painting.where(BLACK).mean() for painting, _ in samples) > 0.05 * len(
        samples
    )
    return along > 0.8 * total and not (
        outlined_by_zero and _share_of_rim(samples, name, BLACK) > 0.55
    )


def _holds_most_membrane(inks: dict[str, Ink], main: str) -> bool:
    """Among neurons, a thin dark one may look like membrane, but the gaps hold more of it."""
    return (
        BLACK not in inks or not inks[BLACK].is_membrane or inks[main].pixels > inks[BLACK].pixels
    )


def _around(
    membrane: str, samples: Sequence[Sample], inks: dict[str, Ink], complete: bool
) -> Encoding:
    """The roles of the other inks, given the one that marks most of the membranes."""
    roles = {membrane: Role.MEMBRANE}
    backdrop = BLACK if membrane != BLACK and (BLACK in inks or WHITE not in inks) else WHITE
    is_mask = {membrane, backdrop} == {BLACK, WHITE}
    rest = [name for name in inks if name not in (membrane, backdrop, TRANSPARENT, BLURRED)]
    for name in rest:
        if (name == GREY and is_mask) or (membrane, name) == (PAINT_MEMBRANE, PAINT_OTHER):
            continue
        if role := _of_strokes(name, inks[name], samples, on_mask=is_mask and backdrop == BLACK):
            roles[name] = role

    undecided = [name for name in rest if name not in roles]
    for name in undecided:
        # An ink that fills cells ends at membranes. One that says "ignore this" cuts across them.
        fills_cells = _share_of_rim(samples, name, membrane) > 0.55
        strokes = _wide_share(samples, name) < 0.5 or _largest_share(samples, name) < 0.12
        if (membrane, name) == (PAINT_MEMBRANE, PAINT_OTHER):
            # Strokes of 2 over false membranes are the point of a correction.
            is_other = fills_cells or strokes or _share_of_rim(samples, BLACK, membrane) < 0.55
        elif is_mask:
            is_other = fills_cells and _share_of_rim(samples, backdrop, membrane) < 0.55
        else:
            is_other = fills_cells or (strokes and name != GREY and inks[name].darkness < 0)
        roles[name] = Role.OTHER if is_other else Role.UNJUDGED

    painted_other = any(roles[name] == Role.OTHER for name in undecided)
    counts = not painted_other and (is_mask or complete or TRANSPARENT in inks)
    roles[backdrop] = Role.OTHER if counts else Role.CANVAS
    only_strokes = complete and backdrop not in inks and not painted_other
    roles[TRANSPARENT] = Role.OTHER if only_strokes else Role.CANVAS
    return Encoding({GREY: Role.UNJUDGED} | roles)


def _of_strokes(name: str, ink: Ink, samples: Sequence[Sample], on_mask: bool) -> Role | None:
    """The role of a further ink that may have been used to add membranes or to strike them out."""
    faint = name.isdecimal() and 1 < int(name) <= LARGEST_CODE
    thin = on_mask and _wide_share(samples, name) < 0.5
    if not ink.may_be_membrane:
        # Lines on a mask where nothing was proposed can only be additions, even to widen it.
        added = thin and ink.proposed < 0.1 and (name in HUES or name == PAINT_MEMBRANE)
        return Role.MEMBRANE if added else Role.OTHER if on_mask and faint else None
    if ink.proposed < 0.35:
        return Role.MEMBRANE
    if on_mask and faint:
        return Role.OTHER  # An eraser that is not quite black.
    pairs = [(p.where(BLACK), e.proposal) for p, e in samples if e.proposal is not None]
    erased, proposed = np.sum([((black & p).sum(), p.sum()) for black, p in pairs], axis=0)
    require(
        on_mask and erased > 0.02 * proposed,  # Then black was the eraser.
        _unclear(name, "may add membranes or strike them out"),
    )
    return Role.MEMBRANE


def _unclear(name: str, because: str) -> str:
    return f"is ambiguous: its {name} {because}.{SAY_HOW}"


def _measure(samples: Sequence[Sample]) -> dict[str, Ink]:
    def totals(sample: Sample) -> Array:
        painting, evidence = sample
        index = painting.index.ravel().astype(np.intp)
        proposal = np.zeros(len(index)) if evidence.proposal is None else evidence.proposal.ravel()
        weights = None, evidence.darkness.ravel(), proposal, evidence.grey.ravel()
        return np.array([np.bincount(index, w, len(painting.names)) for w in weights])

    sums: defaultdict[str, Array] = defaultdict(lambda: np.zeros(4))
    tables = ordered_map(totals, samples, usable_cores())
    for (painting, _), table in zip(samples, tables, strict=True):
        for name, column in zip(painting.names, table.T, strict=True):
            sums[name] += column
    return {
        name: Ink(n, *(np.divide(rest, n)).tolist())
        for name, (n, *rest) in sums.items()
        if n >= LEAST_PX
    }


def _wide_share(samples: Sequence[Sample], name: str) -> float:
    areas = [(e, p.where(name)) for p, e in samples if name in p.names]
    return float(sum(e.wide(area).sum() for e, area in areas) / sum(a.sum() for _, a in areas))


def _largest_share(samples: Sequence[Sample], name: str) -> float:
    return max(float(painting.where(name).mean()) for painting, _ in samples)


def _share_of_rim(samples: Sequence[Sample], name: str, neighbour: str) -> float:
    """How much of the outline of one ink runs along another."""
    along = total = 0
    for painting, _ in samples:
        area = painting.where(name, BLURRED) & grown(painting.where(name), 1)
        rim = grown(area, 1) & ~area
        along += int((rim & painting.where(neighbour, BLURRED)).sum())
        total += int(rim.sum())
    return along / max(total, 1)


def _is_thin_or_known(samples: Sequence[Sample], name: str, ink: Ink) -> bool:
    """A filled neuron may be dark too. Myelin is as wide, but darker, and has membranes with it."""
    if ink.proposed > 0.5 or ink.grey < GREY_MEAN - 1.3 * GREY_STD:
        return True
    if ink.darkness > CLEARLY_MEMBRANE:
        return True
    areas = [(e, p.where(name)) for p, e in samples if name in p.names]
    lines = np.concatenate([e.darkness[area & ~e.wide(area)] for e, area in areas])
    return bool(
        len(lines) > 0.4 * ink.pixels or (len(lines) > 0.1 * ink.pixels and lines.mean() > 0.3)
    )
