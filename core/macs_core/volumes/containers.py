"""Choosing the volume in a container that holds several arrays."""

import re

from macs_core.errors import require

_LABELS = re.compile(
    r"label|seg|mask|membrane|neuron|cleft|truth|predict|(^|[/_])(gt|ids)($|[/_])", re.I
)


def choose_array(container: str, names: list[str]) -> str:
    """The only array, or else the only one whose name does not suggest labels."""
    require(names, f"{container} holds no array with two or more axes.")
    images = [name for name in names if not _LABELS.search(name)] or names
    require(
        len(images) == 1,
        f"{container} holds {len(images)} volumes: {', '.join(images[:8])}.\n"
        f"Name one, as in: {container}/{images[0]}",
    )
    return images[0]
