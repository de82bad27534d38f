"""An encoding says what each ink means, and so turns a painting into a label."""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Self

import numpy as np
from scipy import ndimage

from macs_core.errors import require
from macs_core.labels.evidence import NEAR_PX, Evidence
from macs_core.labels.inks import BLACK, BLURRED, GREY, HUES, TRANSPARENT, WHITE, Painting
from macs_core.types import MEMBRANE, NOT_JUDGED, Array, Bytes, Mask

MEMBRANE_NM = 24.0
MEMBRANE_PX = 4.0
"""The width drawn between neuron ids: in nm, or in pixels if their size is unknown."""


class Role(Enum):
    MEMBRANE = "membrane"
    OTHER = "other"
    CANVAS = "canvas"
    """Left as it was. It is "not membrane" only inside cells that the strokes have closed."""
    UNJUDGED = "unjudged"


PHRASES = {
    Role.MEMBRANE: "membrane",
    Role.OTHER: "not membrane",
    Role.CANVAS: "unpainted",
    Role.UNJUDGED: "not judged",
}
NAMED = {
    "white": "membrane=white+1,other=0",
    "black": "membrane=0,other=white+1",
    "strokes": f"membrane=white+1+{'+'.join(HUES)},canvas=0+transparent",
}
CHOICES = (
    "white, black or strokes (for how membranes are drawn), ids, "
    "or each value's role, as in membrane=1+red,other=2"
)
SAY_HOW = f" To state what its values mean, give --encoding: {CHOICES}."


@dataclass(frozen=True)
class Encoding:
    roles: dict[str, Role] = field(default_factory=dict)
    """By ink. Any other ink is not judged or, with `ids`, a neuron."""
    ids: bool = False
    stated: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.strip().lower() == "ids":
            return cls(ids=True, stated=True)
        roles: dict[str, Role] = {}
        words = "|".join([r"-?[0-9]+(?:\.[0-9]+)?", "black", GREY, WHITE, TRANSPARENT, *HUES])
        form = rf"({'|'.join(role.value for role in Role)})=((?:{words})(?:\+(?:{words}))*)"
        cleaned = text.lower().replace(" ", "").replace("gray", GREY)
        for part in NAMED.get(cleaned, cleaned).split(","):
            require(
                match := re.fullmatch(form, part), f"--encoding is {text!r}, but must be {CHOICES}."
            )
            assert match
            for ink in match[2].replace("black", BLACK).split("+"):
                require(ink not in roles, f"--encoding gives {ink} two roles.")
                roles[ink] = Role(match[1])
        if Role.OTHER not in roles.values():
            roles = dict.fromkeys((BLACK, TRANSPARENT), Role.CANVAS) | roles
        return cls(roles, stated=True)

    def __str__(self) -> str:
        if self.ids:
            return "each value is a neuron, and membrane lies between neurons"
        inks = {role: [ink for ink, its in self.roles.items() if its == role] for role in Role}
        said = (f"{_listed(names)}: {PHRASES[role]}" for role, names in inks.items() if names)
        return "; ".join(said)

    def where(self, painting: Painting, role: Role) -> Mask:
        inks = (ink for ink, its in self.roles.items() if its == role)
        return painting.where(*(self.name_in(painting, ink) for ink in inks))

    def name_in(self, painting: Painting, ink: str) -> str:
        """A stated value, such as 250, stands for its whole ink, unless that has a role itself."""
        alias = painting.aliases.get(ink, ink)
        return ink if alias in self.roles else alias

    def apply(
        self, painting: Painting, evidence: Evidence, width_px: float, complete: bool
    ) -> Bytes:
        """The label. A canvas stays unjudged here. In a `complete` label, 0 is never unpainted."""
        if not self.ids:
            return as_label(self.where(painting, Role.MEMBRANE), self.where(painting, Role.OTHER))
        unclear = painting.where(BLURRED, *(i for i, r in self.roles.items() if r == Role.UNJUDGED))
        ids = np.where(painting.where(BLACK, TRANSPARENT) | unclear, 0, painting.index + 1)
        membrane = membranes_from_ids(ids, width_px)
        if not complete:  # Between painted neurons, 0 is membrane; further from them, unpainted.
            unclear |= ~_closed(ids > 0, evidence.px(NEAR_PX))
        return as_label(membrane & ~unclear, ~membrane & ~unclear)


def as_label(membrane: Mask, other: Mask) -> Bytes:
    label = np.full(membrane.shape, NOT_JUDGED, np.uint8)
    label[other], label[membrane] = 0, MEMBRANE
    return label


def membranes_from_ids(ids: Array, width_px: float) -> Mask:
    """Id 0, and a band of `width_px`, rounded to an even number, midway between neighbours."""
    nearest = ndimage.distance_transform_edt(ids == 0, return_distances=False, return_indices=True)
    filled, edge = ids[tuple(nearest)], np.zeros(ids.shape, bool)
    for values, marks in ((filled, edge), (filled.T, edge.T)):
        touch = values[1:] != values[:-1]
        marks[1:] |= touch
        marks[:-1] |= touch
    if edge.any():
        edge = ndimage.distance_transform_edt(~edge) <= max(round(width_px / 2) - 1, 0)
    membrane: Mask = edge | (ids == 0)
    return membrane


def _closed(mask: Mask, radius_px: int) -> Mask:
    closed: Mask = ndimage.binary_closing(np.pad(mask, radius_px, "edge"), iterations=radius_px)
    return closed[radius_px:-radius_px, radius_px:-radius_px]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (" and others" if len(names) > 6 else "")
