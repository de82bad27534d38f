"""Gathers the labels of all rounds so far, from wherever annotators left them."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from macs_core.box import Box
from macs_core.errors import MacsError, explained, require
from macs_core.labels.encoding import Encoding
from macs_core.labels.evidence import Evidence
from macs_core.labels.files import read_label_image
from macs_core.labels.reading import Source, read_labels
from macs_core.labels.unpainted import is_edited_proposal
from macs_core.labels.webknossos import open_download
from macs_core.models.folder import Model
from macs_core.runs.corrections import LEARNT, Correction, Origin, load_learnt
from macs_core.runs.explicit import MEANING, read_explicit
from macs_core.runs.folder import MARGIN_PX, Run, is_run
from macs_core.runs.history import Round, followed, runs_beside, with_earlier_rounds
from macs_core.runs.record import Patch, VolumeRecord
from macs_core.runs.saved import original_proposal, saved_labels
from macs_core.runs.starts import Start
from macs_core.runs.whereabouts import find_model, find_volume, is_there, shows_patches
from macs_core.types import MEMBRANE, NOT_JUDGED, Array, Bytes
from macs_core.volumes import VolumeLike, open_volume

Key = tuple[str, int]
Canvas = Callable[[VolumeRecord, Box], Array]


@dataclass(frozen=True)
class Problem:
    message: str
    """It names the label, the cause and the remedy."""
    image: Bytes | None = None
    values: Array | None = None
    """The patch and what was saved for it, to show side by side."""


@dataclass
class Gathered:
    rounds: list[Run]
    """The newest first."""
    by_patch: dict[Key, Correction] = field(default_factory=dict)
    learnt: set[Key] = field(default_factory=set)
    """The patches that the model has learnt from before."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def corrections(self) -> list[Correction]:
        """Those to learn from."""
        return [c for c in self.labelled if not c.origin.audit]

    @property
    def audited(self) -> list[Correction]:
        return [c for c in self.labelled if c.origin.audit]

    @property
    def labelled(self) -> list[Correction]:
        age = {run.record.job: number for number, run in enumerate(self.rounds)}
        return sorted(
            self.by_patch.values(), key=lambda c: (age.get(c.origin.job, len(age)), c.origin.key)
        )

    def require_usable(self, corrections: Sequence[Correction]) -> None:
        count, folder = len(self.problems), self.rounds[0].folder("labels")
        listed = "".join(f"\n- {problem.message}" for problem in self.problems)
        require(
            not count, f"{count} {'label has' if count == 1 else 'labels have'} a problem:{listed}"
        )
        require(
            corrections,
            f"Nothing is labelled yet. Save corrections in {folder}, or give --labels.",
        )


@dataclass(frozen=True)
class _Found:
    run: Run
    patch: Patch
    values: Array
    name: str
    """For messages."""
    source: str
    digest: str = ""


def gather(
    runs: Sequence[Run],
    labels: Sequence[VolumeLike] = (),
    model: Model | None = None,
    encoding: str | None = None,
    volume: VolumeLike = None,
) -> Gathered:
    """From the runs' folders, from label volumes and downloads, and from what `model` has learnt.

    Where several label one pixel, they count in that order. `runs` begin with the newest.
    """
    stated = None if encoding is None else Encoding.parse(encoding)
    history, kept = (Round.of(model), load_learnt(model)) if model else (Round(), [])
    earlier, canvases = (
        followed(links or [], model.path) if model else []
        for links in (history.runs, history.labels)
    )
    present = list(filter(is_run, earlier))
    audits = runs_beside(runs[0].path, runs[0].record.volumes, audits_only=True)
    result = Gathered(with_earlier_rounds([*runs, *present], quiet=bool(kept)))
    result.rounds += [run for run in audits if run.path not in [r.path for r in result.rounds]]
    result.by_patch = {c.origin.key: c for c in kept}
    result.learnt = set(result.by_patch)
    result.by_patch = _known_to_the_scorer(result.rounds, model) | result.by_patch
    known = dict(result.by_patch)
    if model and history.patches and not kept:
        # A model of the first release has no copy of its labels, but lists where they were.
        learnt = [run for run in result.rounds if run.path in [path.resolve() for path in present]]
        result.learnt = {(run.record.job, patch.rank) for run in learnt for patch in run.queue}
        lost = [path for path in (*earlier, *canvases) if not is_there(path)]
        result.notes += [
            f"{model.path} has no {LEARNT} folder, and {path}, which it learnt from, is gone. "
            "If it has moved, name it too."
            for path in lost
        ]
        labels = [*labels, *(path for path in canvases if path not in lost)]

    open_patches = [(run, patch) for run in result.rounds for patch in run.accepted()]
    for run in result.rounds:
        for patch in run.rejected():
            result.by_patch.pop((run.record.job, patch.rank), None)
    if len(labels):
        _require_one_volume(result.rounds, volume)
    for source in reversed(labels):
        _add(result, _on_canvas(result, source, open_patches), Source(stated, on_canvas=True))
    for run in result.rounds:
        _add(result, _in_folder(result, run, known), Source(stated))
    return result


def _known_to_the_scorer(rounds: Sequence[Run], model: Model | None) -> dict[Key, Correction]:
    """What the model that scored the last run has learnt. It may have the only copy of a label."""
    try:
        scorer = find_model(rounds[0])
    except MacsError:
        return {}
    jobs = {run.record.job for run in rounds}
    kept = [] if model and model.path == scorer.path else load_learnt(scorer)
    return {c.origin.key: c for c in kept if c.origin.job in jobs}


def _in_folder(result: Gathered, run: Run, kept: dict[Key, Correction]) -> list[_Found]:
    saved, rejected = saved_labels(run), run.rejected()
    result.problems += map(Problem, saved.problems)
    result.notes += saved.notes
    found = []
    for rank, path in sorted(saved.files.items()):
        if (patch := run.queue[rank - 1]) in rejected:
            continue
        try:
            with explained(f"Cannot read {path}"):
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
            known = kept.get((run.record.job, rank))
            if known and known.origin.digest == digest:  # What it meant was settled back then.
                _put(result, known)
                continue
            source, label = f"{path.parent.name}/{path.name}", read_explicit(path)
            values = read_label_image(path) if label is None else label
            item = _Found(run, patch, values, str(path), source, digest)
            if label is None or label.shape != patch.box.shape[1:]:
                found.append(item)
            elif (label != NOT_JUDGED).any():
                start = Start.load(run, patch)
                began_as = start.label == MEMBRANE if start else None
                origin = _origin(item, MEANING, [])
                _put(result, Correction(origin, run.context_grey(patch), label, began_as))
        except MacsError as error:
            result.problems.append(Problem(str(error)))
    return found


def _on_canvas(
    result: Gathered, source: VolumeLike, patches: list[tuple[Run, Patch]]
) -> list[_Found]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the label array"
    try:
        with ExitStack() as stack:
            canvas = _open_canvas(source, stack)
            parts = (
                (run, patch, canvas(run.volume_of(patch), patch.box)) for run, patch in patches
            )
            found = [
                _Found(
                    run,
                    patch,
                    values,
                    f"Patch {patch.stem} of {run.path.name} in {name}",
                    Path(name).name,
                )
                for run, patch, values in parts
                if values.any()
            ]
    except MacsError as error:
        result.problems.append(Problem(str(error)))
        return []
    if not found:
        result.notes.append(f"Nothing is painted inside any queued patch of {name}.")
    return found


def _open_canvas(source: VolumeLike, stack: ExitStack) -> Canvas:
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".zip":
        read = stack.enter_context(open_download(Path(source)))
        return lambda record, box: read(record.in_viewer(box))
    painted = open_volume(source, stored=True)

    def canvas(record: VolumeRecord, box: Box) -> Array:
        require(
            painted.shape == record.shape,
            f"{painted.name} has the shape {painted.shape}, but the volume has {record.shape}.",
        )
        values: Array = painted.read_channels(box)[0]
        return values

    return canvas


def _require_one_volume(rounds: Sequence[Run], given: VolumeLike) -> None:
    (last, first), *others = [(run, record) for run in rounds for record in run.record.volumes]
    others = [(run, record) for run, record in others if not record.looks_like(first)]
    if others:
        with suppress(MacsError):
            volume = find_volume(last, first, given)
            others = [other for other in others if not shows_patches(volume, *other)]
    require(
        not others,
        "These runs cover several volumes, so it is unclear which one --labels belongs to. "
        "Save each patch's label in its run's labels folder.",
    )


def _add(result: Gathered, found: list[_Found], source: Source) -> None:
    greys, saved = [], []
    for item in found:
        greys.append(grey := item.run.context_grey(item.patch))
        image = grey[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]
        resampling = item.run.volume_of(item.patch).resampling
        saved.append(
            (item.values, Evidence(image, original_proposal(item.run, item.patch), resampling))
        )
    readings = read_labels(saved, source)
    for item, grey, (_, evidence), reading in zip(found, greys, saved, readings, strict=True):
        if reading.label is None:
            result.problems.append(
                Problem(f"{item.name} {reading.problem}", evidence.grey, item.values)
            )
            continue
        result.notes += [f"{item.name}: {note}" for note in reading.notes]
        if (reading.label == NOT_JUDGED).all():
            if not (reading.notes or source.on_canvas):
                result.notes.append(f"Nothing is painted in {item.name}, so it is left out.")
            continue
        origin = _origin(item, reading.encoding, reading.notes)
        proposal = evidence.proposal
        edited = proposal is not None and is_edited_proposal(reading.label == MEMBRANE, proposal)
        _put(result, Correction(origin, grey, reading.label, proposal if edited else None))


def _origin(item: _Found, encoding: str, notes: list[str]) -> Origin:
    record = item.run.volume_of(item.patch)
    return Origin(
        job=item.run.record.job,
        rank=item.patch.rank,
        run=item.run.path.name,
        source=item.source,
        digest=item.digest,
        encoding=encoding,
        notes=notes,
        pixel_size_nm=record.pixel_size_nm,
        resampling=record.resampling,
        audit=item.run.record.settings.audit,
        volume_shape=record.shape,
        corner=item.patch.box.start,
    )


def _put(result: Gathered, new: Correction) -> None:
    """An earlier label fills what `new` leaves unjudged, unless both are the patch's own file."""
    old = result.by_patch.get(new.origin.key)
    if old and not (old.origin.digest and new.origin.digest):
        new = replace(new, label=np.where(new.label == NOT_JUDGED, old.label, new.label))
    result.by_patch[new.origin.key] = new
