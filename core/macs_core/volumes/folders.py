"""A folder of images, each of them one section or a short stack of sections."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from macs_core.box import Box
from macs_core.errors import require
from macs_core.types import Array
from macs_core.volumes.images import IMAGE_SUFFIXES, open_image
from macs_core.volumes.volume import Volume, by_section

WHOLE = r"[0-9]+"
DECIMAL = r"(?:(?<==)-)?[0-9]+(?:\.[0-9]+)?"
"""A dash is a minus sign only after "=", as in z=-0.25."""
COPY = re.compile(r"(.+?)( ?\(\d+\)| copy( \d+)?| - copy( \(\d+\))?| \((another )?copy\))", re.I)
"""How browsers and file managers name a second copy of a file."""


def image_files(folder: Path) -> list[Path]:
    """In natural order, so that 2.png comes before 10.png; without hidden and stray files."""
    paths = [p for p in folder.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and p.name[0] != "."]
    return sorted(filter(Path.is_file, paths), key=lambda path: (_numbers(path), path.name))


def open_folder(folder: Path, stored: bool) -> Volume:
    found = image_files(folder)
    require(found, f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}) and is no Zarr or N5.")
    parts = {path: open_image(path, stored) for path in _series(folder, found)}
    paths = _in_order(folder, parts)
    first = parts[paths[0]]
    for part in parts.values():
        require(
            (part.shape[1:], part.dtype) == (first.shape[1:], first.dtype),
            f"{part.name} is {part.shape[1:]} {part.dtype}, but {first.name} is "
            f"{first.shape[1:]} {first.dtype}. The sections of a volume must be alike.",
        )
    sections = [(parts[path], z) for path in paths for z in parts[path].box.z]
    notes = []
    if skipped := sorted(path.name for path in set(found) - set(paths)):
        notes.append(f"Left out, as they have no section number: {', '.join(skipped)}.")
    if len(sections) > len(paths) > 1:
        notes.append(f"{len(paths)} stacks are joined along z, in the order of their names.")

    def read(z: int, box: Box) -> Array:
        part, within = sections[z]
        data: Array = part.read_channels(box.section(within))[0]
        return data

    return replace(
        first,
        name=str(folder),
        format=first.format if len(found) == 1 else f"folder of {first.format}",
        shape=(len(sections), *first.shape[1:]),
        fetch=by_section(read),
        identify=lambda: f"{image_files(folder)}{[part.identify() for part in parts.values()]}",
        notes=first.notes + notes,
    )


def _numbers(path: Path, form: str = WHOLE) -> list[Decimal]:
    return [Decimal(digits) for digits in re.findall(form, path.stem)]


def _series(folder: Path, paths: list[Path]) -> list[Path]:
    """The one numbered series among `paths` or, if none has a number, all of them."""
    stems = {path.stem: path for path in paths}
    for path in paths:
        original = (copy := COPY.fullmatch(path.stem)) and stems.get(copy[1])
        require(
            not original,
            f"{path} is named like a copy of {original}, so it is unclear whether it is a section. "
            "Remove it, or give each section a number of its own.",
        )
    numbered = [path for path in paths if _numbers(path)]
    patterns = list(dict.fromkeys(re.sub(DECIMAL, "#", path.stem) for path in numbered))
    require(
        len(patterns) <= 1,
        f"{folder} holds more than one series of images: {', '.join(patterns[:3])}. "
        "Give each series a folder of its own.",
    )
    if numbered and 2 * len(numbered) <= len(paths):
        # Too many to pass for overviews, unless their size sets them apart from the sections.
        size = open_image(numbered[0]).shape
        for path in sorted(set(paths) - set(numbered)):
            require(
                open_image(path).shape != size,
                f"In {folder}, {numbered[0].name} has a number but {path.name} has none, so it is "
                "unclear which images are sections. Number them all, or move the others out.",
            )
    return numbered or paths


def _in_order(folder: Path, parts: dict[Path, Volume]) -> list[Path]:
    """By the number that counts the sections. Others, such as a depth, may rise or fall with it."""
    paths = list(parts)
    if len(paths) == 1 or not _numbers(paths[0]):
        return paths
    columns = _varying(paths, WHOLE)
    if len(columns) != 1:
        paths.sort(key=lambda path: _numbers(path, DECIMAL))
        columns = _varying(paths, DECIMAL)
    steps = [[b - a for a, b in pairwise(column)] for column in columns] or [[Decimal()]]
    require(
        len(steps) == 1 or all(min(some) > 0 or max(some) < 0 for some in steps),
        f"The names in {folder} differ in several numbers, as in {paths[0].name} and "
        f"{paths[-1].name}, so they may be tiles. Stitch tiles, and give each section one number.",
    )
    depths = [parts[path].shape[0] for path in paths[:-1]]
    counts_sections = max(depths) > 1 and depths in steps
    if not counts_sections and not any(len(set(some)) == 1 and some[0] for some in steps):
        _refuse_uneven(folder, paths, steps[0])
    return paths


def _varying(paths: Sequence[Path], form: str) -> list[tuple[Decimal, ...]]:
    columns = zip(*(_numbers(path, form) for path in paths), strict=False)
    return [column for column in columns if len(set(column)) > 1]


def _refuse_uneven(folder: Path, paths: Sequence[Path], steps: Sequence[Decimal]) -> None:
    for (a, b), step in zip(pairwise(paths), steps, strict=False):
        require(step, f"{a} and {b.name} are both the same section. Remove one.")
    for (a, b), step in zip(pairwise(paths), steps, strict=True):
        require(
            step == min(steps),
            f"{folder} has a gap between {a.name} and {b.name}, which would shift every later "
            "section. Put a blank image in the place of each lost section, or renumber the files.",
        )
