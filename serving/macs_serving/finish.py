"""Completes a run folder whose scores are in place: the queue, its crops and the report."""

from collections.abc import Callable, Sequence
from functools import partial

from macs_deploy.core.errors import NoPatches
from macs_deploy.core.progress import log
from macs_deploy.core.threads import ordered_map
from macs_serving.crops import OUTPUTS, make_folders, write_crop
from macs_serving.plan import Plan
from macs_serving.report import MAX_CARDS, Card, make_card, write_report
from macs_serving.run import Patch, Run, VolumeRecord
from macs_serving.selection import Past, choose
from macs_serving.selection.grid import Grid
from macs_serving.whereabouts import shows_patches


def finish_run(run: Run, earlier: Sequence[Run], plan_of: Callable[[str], Plan]) -> None:
    """Fills in `run`'s queue; the caller saves the record. `plan_of` takes a volume's name."""
    record, settings = run.record, run.record.settings
    grids = [
        Grid(volume, run.path / volume.scores, settings.patch // 2) for volume in record.volumes
    ]

    def past(volume: VolumeRecord) -> Past:
        """The earlier runs' patches that lie in this volume, whatever it was called then."""
        found = Past()
        for other in earlier:
            for its in (v for v in other.record.volumes if v.shape == volume.shape):
                if its.is_known_as(volume) or shows_patches(
                    plan_of(volume.name).volume, other, its
                ):
                    found.queued += [p.box for p in other.queue if p.volume == its.name]
                    found.rejected += [p.box for p in other.rejected() if p.volume == its.name]
        return found

    pasts = [past(volume) for volume in record.volumes]
    if earlier and not any(p.queued for p in pasts):
        log.warning("The excluded runs are of other volumes, so no patch is kept out.")
    record.patches = choose(grids, settings, pasts)
    if not run.queue:
        raise NoPatches(
            f"No patch of {settings.patch} px lies wholly in tissue"
            + (", outside the excluded runs' patches" if earlier else "")
            + ". Try a smaller --patch, or a larger --roi or --mask."
        )
    if len(run.queue) < settings.k:
        log.info("Only %d of %d patches fit in the tissue.", len(run.queue), settings.k)

    def crop(plan: Plan, patch: Patch) -> tuple[int, Card | None]:
        written = write_crop(run.path, plan, patch)
        return patch.rank, make_card(patch, written) if patch.rank <= MAX_CARDS else None

    make_folders(run.path)
    cards: dict[int, Card] = {}
    for volume in record.volumes:
        if patches := [patch for patch in run.queue if patch.volume == volume.name]:
            plan = plan_of(volume.name).for_crops(OUTPUTS)
            # In file order, so that neighbours share what has been decoded.
            patches.sort(key=lambda p: (p.z // plan.volume.chunks[0], p.y, p.x))
            made = ordered_map(partial(crop, plan), patches, plan.threads)
            cards |= {rank: card for rank, card in made if card}
    write_report(run, grids, cards)
