"""review.html: each correction as it will be learnt, over its image, and every problem."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from macs_core.progress import log
from macs_core.runs.corrections import Correction
from macs_core.runs.gathering import Gathered
from macs_core.staging import write_whole
from macs_core.types import MEMBRANE, NOT_JUDGED, Array
from macs_core.volumes.volume import colour_channels
from macs_serving.outputs.pages import data_address, overlay, render, thinned

MAX_CARDS = 500
COLOURS = [(0, 0, 0, 0), (0, 214, 255, 140), (120, 60, 20, 150)]
"""Of "not membrane", "membrane" and "not judged"."""


def write_review(gathered: Gathered) -> Path:
    """Into the newest run's folder. Also logs the notes."""
    for note in gathered.notes:
        log.warning("%s", note)
    corrections, run = gathered.labelled, gathered.rounds[0]
    problems = [
        {"message": p.message, "image": _image(p.image), "saved": _image(p.values)}
        for p in gathered.problems
    ]
    page = render(
        "review.html",
        run=run,
        count=len(corrections),
        labelled=sum(c.origin.job == run.record.job for c in corrections),
        rejected=len(run.rejected()),
        cards=[_card(c, c.origin.key in gathered.learnt) for c in corrections[:MAX_CARDS]],
        problems=problems,
        notes=gathered.notes,
    )
    write_whole(path := run.file("review.html"), page)
    ranks = [
        c.origin.rank for c in corrections if c.origin.job == run.record.job and not c.origin.digest
    ]
    write_whole(run.file(".reviewed.json"), json.dumps(ranks).encode())
    return path


def summary(correction: Correction) -> dict[str, object]:
    label = correction.label
    return correction.origin.model_dump(
        include={"run", "rank", "source", "encoding", "notes", "audit"}
    ) | {
        "membrane": round(float((label == MEMBRANE).mean()), 4),
        "judged": round(float((label != NOT_JUDGED).mean()), 4),
    }


def _card(correction: Correction, learnt: bool) -> dict[str, object]:
    label = thinned(correction.label)
    classes = (label == MEMBRANE) + np.uint8(2) * (label == NOT_JUDGED)
    pictures = {"image": _image(correction.image), "label": overlay(classes, COLOURS)}
    return summary(correction) | pictures | {"learnt": learnt}


def _image(values: Array | None) -> str:
    """Stretched to its own range, so that labels of 0 and 1 show too."""
    if values is None:
        return ""
    real = np.nan_to_num(
        colour_channels(np.atleast_3d(thinned(values))).astype(float), posinf=0, neginf=0
    )
    stretched = (real - real.min()) * (255 / (np.ptp(real) or 1))
    channels = np.broadcast_to(stretched.astype(np.uint8), (*real.shape[:2], 3))
    return data_address(Image.fromarray(channels), "JPEG", quality=85)
