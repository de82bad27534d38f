"""The files that annotators have saved in a run's folder."""

import filecmp
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tifffile

from macs_core.errors import MacsError
from macs_core.labels.files import read_label_image
from macs_core.runs.folder import Folder, Run, rank_of
from macs_core.runs.record import Patch
from macs_core.types import MEMBRANE, Mask
from macs_core.volumes.images import IMAGE_SUFFIXES

FOLDERS_WITH_LABELS: tuple[Folder, ...] = ("labels", "proposals")


@dataclass
class Saved:
    files: dict[int, Path] = field(default_factory=dict)
    """By rank."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def saved_labels(run: Run) -> Saved:
    """Those in `labels`, and work that was saved over or beside a proposal."""
    saved = Saved()
    for folder in FOLDERS_WITH_LABELS:
        found: dict[int, Path] = {}
        for path in sorted(run.folder(folder).glob("[!.]*")):
            rank = rank_of(path)
            if path.suffix.lower() not in IMAGE_SUFFIXES:
                saved.notes.append(f"{path} is not an image, so it is left out.")
            elif not 1 <= rank <= len(run.queue):
                (saved.problems if folder == "labels" else saved.notes).append(
                    f"{path} belongs to no patch. Name it after its patch, "
                    f"from 0001 to {len(run.queue):04d}, or move it out of that folder."
                )
            elif folder == "proposals" and _is_untouched(run, run.queue[rank - 1], path):
                continue
            elif rank in found:
                saved.problems.append(f"{path} and {found[rank]} are for the same patch. Keep one.")
            elif rank in saved.files:
                saved.notes.append(f"{path} was changed too, but {saved.files[rank]} counts.")
            else:
                found[rank] = path
        saved.files |= found
    return saved


def labelled_ranks(run: Run) -> set[int]:
    """Those with a file of their own, and those that the last review found in a label volume."""
    reviewed = (
        json.loads(path.read_bytes()) if (path := run.file(".reviewed.json")).is_file() else []
    )
    return {*saved_labels(run).files, *reviewed} - {patch.rank for patch in run.rejected()}


def original_proposal(run: Run, patch: Patch) -> Mask | None:
    """What the model proposed. None if that was overwritten, in a run that has no second copy."""
    for path in run.crop(".proposals", patch), run.crop("proposals", patch):
        if path.is_file() and _is_as_written(path, patch):
            proposal: Mask = tifffile.imread(path) > 0
            return proposal
    return None


def _is_untouched(run: Run, patch: Patch, path: Path) -> bool:
    original = run.crop(".proposals", patch)
    if not original.is_file():
        return path == run.crop("proposals", patch) and _is_as_written(path, patch)
    if filecmp.cmp(path, original, shallow=False):
        return True
    try:  # It may have been opened and saved again without a stroke.
        return np.array_equal(read_label_image(path), tifffile.imread(original))
    except MacsError:
        return False


def _is_as_written(path: Path, patch: Patch) -> bool:
    """Editors rewrite a TIFF's tags when they save it."""
    try:
        with tifffile.TiffFile(path) as tiff:
            page, values = tiff.pages.first, tiff.asarray()
            ours = {"shape": [patch.height, patch.width], "axes": "YX"}
            written = (page.software, json.loads(page.description)) == ("tifffile.py", ours)
    except ValueError:
        return False
    return written and bool(np.isin(values, (0, MEMBRANE)).all())
