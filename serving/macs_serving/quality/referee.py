"""Judges a round of `finetune`, before its model is written."""

from collections.abc import Sequence

from macs_core.errors import TransientError
from macs_core.models.folder import Model
from macs_core.models.graph import Contestant
from macs_core.progress import log
from macs_core.runs.corrections import Correction
from macs_core.runs.gathering import Gathered
from macs_core.runs.history import Ruling
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.quality.advice import ADVICE
from macs_serving.quality.report import NAMES, Quality, contestants, unseen


def judge_round(
    gathered: Gathered,
    parent: Model,
    tuned: Contestant,
    held_out: Sequence[Correction],
    halfway: Contestant,
) -> Ruling:
    """By the audits' labels, if there are any. If not, by the labels that were `held_out` until
    the network was `halfway`. Those are few, and were chosen for being hard, so they can show plain
    harm and nothing else."""
    earlier, last = contestants(parent, Choice()), gathered.rounds[0]
    home = next((run for run in gathered.rounds if run.record.settings.audit), last)
    if patches := unseen(gathered.audited, gathered.corrections, gathered.rounds):
        return _by_audit(gathered, Quality.of([*earlier, tuned], patches, home))
    harmed = held_out and Quality.of([earlier[-1], halfway], held_out, home).verdict == "harmed"
    return _ruling("harmed" if harmed else "unmeasured")


def _by_audit(gathered: Gathered, quality: Quality) -> Ruling:
    ruling, before = _ruling(str(quality.verdict)), quality.rounds()[-2]
    ruling.audit = {k: v for k, v in quality.summary().items() if k not in vars(ruling)}
    log.info("On %d audit patches:", len(quality.patches))
    for name, (value, low, high) in quality.changes().items():
        line = "  %-6s %.3f before, %.3f after; the change is from %+.3f to %+.3f."
        log.info(line, NAMES[name], before[name], before[name] + value, low, high)
    try:
        page = quality.write_page(gathered.rounds[0], advice=ruling.advice)
        log.info("For the curve and pictures, open %s", page)
    except TransientError as error:  # Someone else's run may be open for reading only.
        log.warning("%s", error)
    return ruling


def _ruling(verdict: str) -> Ruling:
    undone = verdict == "harmed"
    advice = ADVICE["undone" if undone else verdict]
    (log.warning if "harmed" in verdict else log.info)("%s", advice)
    return Ruling(verdict=verdict, advice=advice, kept_earlier_weights=undone)
