"""report.html: where the model is in doubt, and the queued patches."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image

from macs_core.box import Box, ceil_div
from macs_core.grid import pool_sum
from macs_core.preprocessing.intensity import Levels, normalise
from macs_core.preprocessing.survey import without_nan
from macs_core.runs.folder import Run
from macs_core.runs.record import Patch
from macs_core.types import Array
from macs_serving.outputs.pages import data_address, overlay, render, thinned
from macs_serving.scoring.crops import Crop
from macs_serving.scoring.score_grid import ScoreGrid

MAX_CARDS = 200
MAX_MAPS = 12
MAP_QUADRANTS = 160
PROFILE_SECTIONS = 200
PROFILE_ROWS = 16
HEAT = np.array([(18, 13, 49), (96, 24, 110), (194, 59, 84), (247, 142, 33), (252, 245, 160)])


@dataclass(frozen=True)
class Card:
    """Three layers of one patch, as data addresses."""

    image: str
    membranes: str
    doubt: str


def make_card(patch: Patch, crop: Crop) -> Card:
    mean, std = patch.levels
    grey = normalise(thinned(without_nan(crop.raw)), Levels(mean, 0.8 * abs(std)))
    return Card(
        data_address(Image.fromarray(grey), "JPEG", quality=80),
        overlay(thinned(crop.proposal) >> 7, [(0, 214, 255, a) for a in (0, 130)]),
        overlay(
            thinned(crop.uncertainty)[::2, ::2] >> 6, [(255, 122, 0, a) for a in (0, 40, 120, 210)]
        ),
    )


def write_report(run: Run, grids: list[ScoreGrid], cards: dict[int, Card]) -> None:
    by_name = {grid.record.name: grid for grid in grids}
    sections = list(Counter((p.volume, p.z) for p in run.queue))[:MAX_MAPS]
    maps = [_section_scores(by_name[name], z) for name, z in sections]
    low, high = np.percentile(np.concatenate([m[np.isfinite(m)] for m in maps]), [1, 99])
    heat_maps = [
        {
            "grid": by_name[name],
            "z": z,
            "image": _heat((scores - low) / (high - low or 1.0)),
            "patches": [p for p in run.queue if (p.volume, p.z) == (name, z)],
        }
        for (name, z), scores in sorted(zip(sections, maps, strict=True), key=lambda pair: pair[0])
    ]
    page = render(
        "report.html",
        coverage=run.coverage and run.coverage.shares(),
        run=run.record,
        cards=cards,
        maps=heat_maps,
        low=low,
        high=high,
        profile=_profile(grids[0]) if len(grids) == 1 and not grids[0].record.sample else [],
        pixels=sum(box.size for grid in grids for box in grid.record.scored),
        gradient=",".join(f"rgb({r},{g},{b})" for r, g, b in HEAT),
    )
    run.file("report.html").write_bytes(page)


def _tissue_scores(grid: ScoreGrid, quadrants: Box) -> Array:
    score, _, _, tissue = grid.read(quadrants)[:, 0]
    return np.where(tissue >= 0.5, score, np.nan)


def _section_scores(grid: ScoreGrid, z: int) -> Array:
    """Averaged down, a band at a time, to at most `MAP_QUADRANTS` a side."""
    quadrants = grid.quadrants.section(z)
    step = ceil_div(max(quadrants.shape), MAP_QUADRANTS)
    sums, counts = np.zeros((2, *(ceil_div(n, step) for n in quadrants.shape[1:])))
    for part in (box.coarsen(grid.quadrant_px) for box in grid.record.scored if z in box.z):
        for band in part.section(z).split((1, 32 * step, quadrants.x.stop)):
            scores = _tissue_scores(grid, band)
            _, y, x = band.within(quadrants)
            padding = [(axis.start % step, -axis.stop % step) for axis in (y, x)]
            scores = np.pad(scores, padding, constant_values=np.nan)
            cells = tuple(slice(axis.start // step, ceil_div(axis.stop, step)) for axis in (y, x))
            sums[cells] += pool_sum(np.nan_to_num(scores), step)
            counts[cells] += pool_sum(np.isfinite(scores), step)
    with np.errstate(invalid="ignore"):
        return np.asarray(sums / counts)


def _profile(grid: ScoreGrid) -> list[tuple[int, float]]:
    """The mean score of evenly spaced sections; of large ones, in a band across the middle."""
    quadrants = grid.quadrants
    top = (
        max(0, (len(quadrants.y) - PROFILE_ROWS) // 2) if len(quadrants.y) > 4 * PROFILE_ROWS else 0
    )
    rows = quadrants.y[top : top + PROFILE_ROWS] if top else quadrants.y
    profile = []
    for z in quadrants.z[:: math.ceil(len(quadrants.z) / PROFILE_SECTIONS)]:
        scores = _tissue_scores(grid, Box(range(z, z + 1), rows, quadrants.x))
        profile.append((z, float(np.nanmean(scores)) if np.isfinite(scores).any() else 0.0))
    return profile if len(profile) > 1 else []


def _heat(unit: Array) -> str:
    stops = np.linspace(0, 1, len(HEAT))
    colours = [np.interp(np.nan_to_num(unit), stops, channel) for channel in HEAT.T]
    rgba = np.stack([*colours, 255 * np.isfinite(unit)], axis=-1).astype(np.uint8)
    return data_address(Image.fromarray(rgba), "PNG")
