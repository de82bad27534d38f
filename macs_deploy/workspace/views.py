"""What the page is told: of a patch, of the work in hand, and of the whole project."""

import base64
import io
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image

from macs_core.box import Box
from macs_core.preprocessing.intensity import Levels, measure_levels, normalise
from macs_core.preprocessing.survey import without_nan
from macs_core.runs.explicit import read_explicit
from macs_core.runs.folder import MARGIN_PX
from macs_core.runs.history import Round
from macs_core.types import Bytes
from macs_core.volumes import open_volume
from macs_deploy.workspace.cards import Card
from macs_deploy.workspace.coach import Coach
from macs_deploy.workspace.desk import Desk
from macs_deploy.workspace.drafts import Draft
from macs_deploy.workspace.project import Output
from macs_serving.outputs.pages import coloured, thinned
from macs_serving.segmentation.editing import Sheet

CONTRAST = 1.2
"""On the screen, beside what the network sees."""


def patch_view(draft: Draft) -> dict[str, Any]:
    """`layers` holds each pixel's segment in two bytes, then its mark, and then its label."""
    card, sheet, (done, undone) = draft.card, draft.sheet, draft.card.journal.strokes()
    patch, volume = card.patch, card.run.volume_of(card.patch)
    layers = b"".join(a.tobytes() for a in (sheet.segments.astype("<u2"), sheet.marks, draft.label))
    around = patch.box.grow(MARGIN_PX, sections=1)
    real = (around & Box.of(volume.shape)).within(around)
    return _card(card) | {
        "seen": len(card.journal.entries),
        "start": draft.start_key,
        "model": draft.proposer.model.manifest.name,
        "width": patch.width,
        "height": patch.height,
        "margin": MARGIN_PX,
        "real": [[axis.start, axis.stop] for axis in real],
        "scale": volume.resampling,
        "can_undo": bool(done),
        "can_redo": bool(undone),
        "layers": base64.b64encode(zlib.compress(layers, 1)).decode(),
    }


def _card(card: Card) -> dict[str, Any]:
    facts = {"key": card.key, "status": card.status, "owner": card.owner, "audit": card.is_audit}
    return facts | card.patch.model_dump(include={"z", "y", "x"})


def section_image(card: Card, index: int) -> bytes:
    """The patch in its context as a PNG. `index` 1 is its own section, between 0 and 2."""
    return _encoded(Image.fromarray(_shown(card, index)), "PNG", compress_level=1)


def thumbnail(card: Card) -> bytes:
    grey = thinned(_shown(card, 1)[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX])
    label = read_explicit(card.run.crop("labels", card.patch)) if card.label_digest else None
    if label is None:
        return _encoded(Image.fromarray(np.ascontiguousarray(grey)), "JPEG", quality=80)
    return _encoded(coloured(grey, thinned(Sheet.of_label(label).segments)), "JPEG", quality=80)


def _shown(card: Card, index: int) -> Bytes:
    """Bright membranes stay bright. A neighbour is matched to the patch in brightness."""
    context = open_volume(card.run.crop("context", card.patch))
    raw = without_nan(context.read(context.box.section(index))[0])
    mean, std = card.patch.levels
    if index != 1:
        inner = np.s_[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]
        own = measure_levels(card.run.read_context(card.patch, 0).ravel())
        its = measure_levels(raw[inner].ravel())
        gain = its.std / own.std
        mean, std = its.mean + (mean - own.mean) * gain, std * gain
    return normalise(raw, Levels(mean, abs(std) / CONTRAST))


def _encoded(image: Image.Image, format: str, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def status_view(desk: Desk, coach: Coach) -> dict[str, Any]:
    model, cards = desk.proposer.model, desk.all_cards()
    last = Round.of(model)
    return coach.facts() | {
        "project": desk.project.path.name,
        "model": model.manifest.name,
        "undone": last.advice if last.kept_earlier_weights else "",
        "accepted": sum(bool(card.label_digest) for card in cards),
        "unlearnt": len(coach.unlearnt()),
        "cannot_learn": coach.cannot_learn,
        "present": sorted(desk.present()),
    }


def overview(desk: Desk, coach: Coach) -> dict[str, Any]:
    project, cards, model = desk.project, desk.all_cards(), desk.proposer.model
    seconds, accepted = Counter[str](), Counter[str]()
    for card in cards:
        for entry in card.journal.entries:
            seconds[entry.name] += round(10 * entry.seconds)
        names = [entry.name for entry in card.journal.entries if entry.action == "accept"]
        accepted.update(names[-1:] if card.label_digest else [])
    outputs = {kind: project.output(kind, model.manifest.name) for kind in get_args(Output)}
    volume = cards[0].run.record.volumes[0]
    return {
        "volume": {"name": Path(volume.name).name, "shape": volume.shape},
        "people": [
            {"name": name, "accepted": accepted[name], "seconds": tenths / 10}
            for name, tenths in seconds.most_common()
        ],
        "rounds": Round.of(model).round,
        "patches": [_card(card) | {"version": (card.label_digest or "")[:12]} for card in cards],
        "quality": coach.kept("quality.json")
        if any(c.is_audit and c.label_digest for c in cards)
        else None,
        "comparison": coach.kept("comparison.json"),
        "outputs": {
            kind: str(path.relative_to(project.path))
            for kind, path in outputs.items()
            if path.exists()
        },
    }
