"""Finds a run's volume and model again, and recognises its volume under another name."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from macs_core.errors import MacsError, TransientError, require
from macs_core.models.folder import Model, open_reference
from macs_core.preprocessing.survey import without_nan
from macs_core.runs.folder import Run
from macs_core.runs.record import VolumeRecord
from macs_core.volumes import Volume, VolumeLike, open_volume

LEVELS_ABOVE = 4
"""How far above a run its project's folder may be."""
COMPARED_PATCHES = 4
SAME_PIXELS = 0.98
"""The correlation that a copy keeps after a change of depth or mild JPEG compression. Neighbouring
sections of near-cubic voxels reach 0.9."""


def is_there(path: Path) -> bool:
    """The path of an HDF5 dataset goes on inside its file."""
    return path.exists() or any(map(Path.is_file, path.parents))


def places_of(run: Run, recorded: str) -> Iterator[str]:
    """Where a file is or may be: first as recorded, then as if it had moved along with the run."""
    yield recorded
    parts = Path(recorded).parts
    for first in range(1, len(parts)) if Path(recorded).is_absolute() else ():
        for folder in run.path.parents[:LEVELS_ABOVE]:
            moved = folder.joinpath(*parts[first:])
            if str(moved) != recorded and is_there(moved):
                yield str(moved)


def find_model(run: Run) -> Model:
    """The model that scored the run."""
    known, changed = run.record.model, None
    for place in places_of(run, known.path):
        with suppress(MacsError):
            model = open_reference(place)
            if model.is_or_was(known.hash):
                return model
            changed = changed or model.path
    raise MacsError(
        f"{changed} has changed since it scored {run.path}. To use it anyway, give --model."
        if changed
        else f"The model of {run.path} is no longer at {known.path}. Give --model."
    )


def find_volume(run: Run, record: VolumeRecord, given: VolumeLike = None) -> Volume:
    """The run's volume or, if the user says where it is now, `given`."""
    require(
        given is not None or not record.is_array,
        "The run was made from an array. Pass that array as `volume`.",
    )
    errors = []
    for place in places_of(run, record.name) if given is None else [given]:
        try:
            volume = open_volume(place)
            require(
                volume.shape == record.shape and all(_comparisons(run, record, volume)),
                f"{volume.name} does not hold the data that was scored. Score it again.",
            )
            return volume
        except TransientError:
            raise
        except MacsError as error:
            errors.append(str(error))
    raise MacsError(errors[0] + (" If it has moved, give --volume." if given is None else ""))


def find_mask(run: Run, record: VolumeRecord) -> str | None:
    places = places_of(run, record.mask or "")
    there = (place for place in places if "://" in place or is_there(Path(place)))
    return next(there, record.mask) if record.mask and record.mask != "<array>" else None


def shows_patches(volume: Volume, run: Run, record: VolumeRecord) -> bool:
    """Is this the volume of `record`, perhaps moved or converted? Its queued patches tell."""
    return volume.shape == record.shape and any(_comparisons(run, record, volume))


def _comparisons(run: Run, record: VolumeRecord, volume: Volume) -> Iterator[bool]:
    """For a few of the run's patches whose crops are still there: does `volume` look the same?"""
    patches = [patch for patch in run.queue if patch.volume == record.name]
    for patch in patches[:: 1 + len(patches) // COMPARED_PATCHES]:
        if run.crop("context", patch).is_file():
            crop = run.read_context(patch, margin_px=0).ravel()
            here = without_nan(volume.read(patch.box)[0]).ravel()
            with np.errstate(invalid="ignore", divide="ignore"):
                yield bool(abs(np.corrcoef(crop, here)[0, 1]) > SAME_PIXELS)
