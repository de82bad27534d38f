"""How much of a job's region the network saw, and why it did not see the rest."""

from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True)
class Coverage:
    """Counts of the volume's own pixels."""

    predicted: int = 0
    blank: int = 0
    """Constant or NaN: padding, lost sections, and chunks that are absent from a store."""
    resin: int = 0
    masked: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.predicted + self.blank + self.resin + self.masked

    def shares(self) -> dict[str, float]:
        return {name: round(count / (self.total or 1), 6) for name, count in vars(self).items()}

    def __str__(self) -> str:
        shares = self.shares()
        masked = f", {shares['masked']:.1%} outside the mask" if self.masked else ""
        return (
            f"{shares['predicted']:.1%} predicted, {shares['blank']:.1%} blank or absent, "
            f"{shares['resin']:.1%} skipped as resin{masked}"
        )
