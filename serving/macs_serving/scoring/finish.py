"""Completes a run folder whose scores are in place: the queue, its crops and the report."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

from macs_core.defaults import AUTO
from macs_core.errors import NoPatches
from macs_core.models.graph import Runner
from macs_core.progress import log
from macs_core.runs.folder import Run
from macs_core.runs.history import runs_beside
from macs_core.runs.record import Patch, VolumeRecord
from macs_core.runs.whereabouts import shows_patches
from macs_core.threads import ordered_map
from macs_serving.inference.plan import Plan
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.runtimes.engine import open_engine
from macs_serving.scoring.artefacts import has_artefact
from macs_serving.scoring.crops import CROP_OUTPUTS, write_crop
from macs_serving.scoring.report import MAX_CARDS, Card, make_card, write_report
from macs_serving.scoring.score_grid import ScoreGrid
from macs_serving.scoring.selection import Past, choose


def finish_run(
    run: Run,
    out: Path,
    earlier: Sequence[Run],
    plan_of: Callable[[str], Plan],
    choice: Choice,
    threads: int,
) -> None:
    """Fills in `run`'s queue; the caller saves the record. `plan_of` takes a volume's name.

    `out` is where the run will be, and `choice` what its scores were computed with.
    """
    record, settings = run.record, run.record.settings
    grids = [
        ScoreGrid(volume, run.path / volume.scores, settings.quadrant_px)
        for volume in record.volumes
    ]

    # An audit keeps clear of every run beside it, and every run keeps clear of the audits.
    beside = runs_beside(out, record.volumes, audits_only=not settings.audit)
    if beside := [other for other in beside if other.path not in [e.path for e in earlier]]:
        log.info("Keeping out the patches of %s.", ", ".join(other.path.name for other in beside))

    def past(volume: VolumeRecord) -> Past:
        """The earlier runs' patches that lie in this volume, whatever it was called then."""
        found = Past()
        for other in [*earlier, *beside]:
            for its in (v for v in other.record.volumes if v.shape == volume.shape):
                if its.is_known_as(volume) or shows_patches(
                    plan_of(volume.name).volume, other, its
                ):
                    boxes = found.reserved if other.record.settings.audit else found.queued
                    boxes += [p.box for p in other.queue if p.volume == its.name]
                    found.rejected += [p.box for p in other.rejected() if p.volume == its.name]
        return found

    pasts = [past(volume) for volume in record.volumes]
    if earlier and not any(p.queued or p.reserved for p in pasts):
        log.warning("The excluded runs are of other volumes, so no patch is kept out.")
    if choice.device != "cpu":  # A GPU would take longer to set up than the CPU takes for these.
        choice = Choice(device="cpu", precision="float32")

    @lru_cache(1)
    def runner_for(name: str) -> Runner:
        plan = plan_of(name)
        # A precision that the pass has used has been checked on this tissue already.
        tissue = plan.view.survey.windows if choice.precision == AUTO else []
        return open_engine(plan.model, CROP_OUTPUTS, tissue, choice, threads).run

    with ThreadPoolExecutor(1) as pool:
        if len(record.volumes) == 1:  # Its graph is compiled while the queue is chosen.
            # The plan is made here first, so that the two threads do not each make one.
            plan_of(name := record.volumes[0].name)
            pool.submit(runner_for, name)
        record.patches = choose(
            grids,
            settings,
            pasts,
            lambda n, box: has_artefact(plan_of(record.volumes[n].name), box),
        )
    if not run.queue:
        raise NoPatches(
            f"No patch of {settings.patch} px lies wholly in tissue"
            + (", outside the excluded runs' patches" if earlier or beside else "")
            + ". Try a smaller --patch, or a larger --sample, --roi or --mask."
        )
    if len(run.queue) < settings.k:
        log.info("Only %d of %d patches fit in the tissue.", len(run.queue), settings.k)

    def crop(plan: Plan, runner: Runner, patch: Patch) -> tuple[int, Card | None]:
        written = write_crop(run, plan, runner, patch)
        return patch.rank, make_card(patch, written) if patch.rank <= MAX_CARDS else None

    run.make_folders()
    cards: dict[int, Card] = {}
    for volume in record.volumes:
        if patches := [patch for patch in run.queue if patch.volume == volume.name]:
            plan = plan_of(volume.name)
            # In file order, so that neighbours share what has been decoded.
            patches.sort(key=lambda p: (p.z // plan.volume.chunks[0], p.y, p.x))
            made = ordered_map(partial(crop, plan, runner_for(volume.name)), patches, threads)
            cards |= {rank: card for rank, card in made if card}
    write_report(run, grids, cards)
