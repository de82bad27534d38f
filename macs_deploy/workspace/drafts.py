"""An open patch in memory: what it began as, and the segments that its strokes have led to."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from cachetools import LRUCache

from macs_core.errors import require
from macs_core.models.folder import Model
from macs_core.models.graph import PROBABILITY, predict_image
from macs_core.runs.corrections import resampling_for
from macs_core.runs.folder import MARGIN_PX
from macs_core.runs.gathering import gather
from macs_core.runs.starts import Start
from macs_core.types import Bytes
from macs_deploy.workspace.cards import Card
from macs_deploy.workspace.journal import Entry
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.runtimes.engine import open_engine
from macs_serving.segmentation.editing import Ground, NoEffect, Sheet
from macs_serving.segmentation.patches import segment_patch

REMEMBERED_PX = 8_000_000
"""So many pixels of past states are kept for undo. Earlier ones are worked out again."""


class Proposer:
    """A model that is ready to run on one patch at a time."""

    def __init__(self, model: Model) -> None:
        self.model, choice = model, Choice(device="cpu", precision="float32")
        self._runner = open_engine(model, [PROBABILITY], [], choice, 1).run

    def propose(self, card: Card, context: Bytes) -> tuple[Bytes, Sheet]:
        manifest, volume = self.model.manifest, card.run.volume_of(card.patch)
        resampling = resampling_for(manifest, volume)
        around = predict_image(self._runner, manifest, resampling, context)
        membranes, segments = segment_patch(around, card.patch.box, volume.shape, resampling)
        return membranes, Sheet.of_segments(segments)


class Draft:
    def __init__(self, card: Card, proposer: Proposer) -> None:
        """Until its first edit, a patch shows the newest model's segments. Then that is frozen."""
        self.card, self.proposer, run, patch = card, proposer, card.run, card.patch
        context, resampling = run.context_grey(patch), run.volume_of(patch).resampling
        grey = context[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]
        self._frozen = any(entry.action != "skip" for entry in card.journal.entries)
        if start := Start.load(run, patch) if self._frozen else None:
            self._ground = Ground(grey, start.membranes, resampling)
        else:
            membranes, sheet = proposer.propose(card, context)
            self._ground = Ground(grey, membranes, resampling)
            sheet = Sheet.of_label(_saved_label(card)) if card.label_digest else sheet
            start, self._frozen = Start(membranes, *sheet, sheet.label(self._ground)), False
        self._start = start
        self.start_key = hashlib.sha256(start.label.tobytes()).hexdigest()[:16]
        self._sheets: LRUCache[str, Sheet] = LRUCache(max(2, REMEMBERED_PX // grey.size))

    def is_outdated(self, proposer: Proposer) -> bool:
        return not self._frozen and proposer is not self.proposer

    @property
    def sheet(self) -> Sheet:
        return self._after(self.card.journal.strokes()[0])

    @property
    def label(self) -> Bytes:
        return self.sheet.label(self._ground)

    def act(self, entry: Entry) -> None:
        """Changes nothing unless it is saved."""
        card, (done, undone) = self.card, self.card.journal.strokes()
        if entry.stroke:
            self._sheets[entry.id] = self.sheet.after(entry.stroke, self._ground)
        elif not {"undo": done, "redo": undone}.get(entry.action, True):
            raise NoEffect(f"There is nothing to {entry.action}.")
        if not self._frozen:
            self._start.save(card.run, card.patch)
        if entry.action == "accept":
            card.accept(self.label)
        elif entry.action == "reject":
            card.reject()
        card.journal.add(entry)
        self._frozen |= entry.action != "skip"

    def _after(self, strokes: Sequence[Entry]) -> Sheet:
        known = max(
            (n for n, entry in enumerate(strokes, 1) if entry.id in self._sheets), default=0
        )
        first = Sheet(self._start.segments, self._start.marks)
        sheet = self._sheets[strokes[known - 1].id] if known else first
        for entry in strokes[known:]:
            assert entry.stroke
            with suppress(NoEffect):
                sheet = sheet.after(entry.stroke, self._ground)
            self._sheets[entry.id] = sheet
        return sheet


def _saved_label(card: Card) -> Bytes:
    """One that was made in another tool, as `finetune` would read it."""
    gathered, stem = gather([card.run]), card.patch.stem
    found = gathered.by_patch.get((card.run.record.job, card.patch.rank))
    said = [problem.message for problem in gathered.problems] + gathered.notes
    require(found, next((text for text in said if stem in text), f"Cannot read label {stem}."))
    assert found
    return found.label
