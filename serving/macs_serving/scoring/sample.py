"""`score --sample`: tiles that are spread over a volume, and cost the same whatever its size.

They follow from the volume's shape alone. A larger sample holds all the tiles of a smaller one.
"""

import math
from bisect import bisect_right

from macs_core.box import Box, round_up
from macs_serving.inference.plan import Plan

TILE_PX = 512
"""In model pixels. Smaller tiles would spread better, but spend more on their halos."""
TILES_PER_SECTION = 4
"""Each new section must be measured, and some formats decode it whole."""
TRIES = 200
"""For each tile that is wanted, so that a mask of half a percent still fills the sample."""


def sample_tiles(plan: Plan, mpx: float, quadrant_px: int) -> list[Box] | None:
    """None if the sample would be the whole region."""
    extent, mask, wanted = plan.target.extent, plan.target.mask, mpx * 1e6
    if wanted >= extent.size:
        return None
    side = max(int(TILE_PX * plan.view.resampling), 4 * quadrant_px)
    step = math.lcm(plan.grid_px, quadrant_px)
    rows, columns = (_edges(axis, side, step) for axis in (extent.y, extent.x))
    tiles, pixels = dict[Box, bool](), 0
    for number in range(TRIES * math.ceil(wanted / side**2)):
        z = extent.z[int(len(extent.z) * _halton(1 + number // TILES_PER_SECTION, 2))]
        y, x = _span(rows, _halton(1 + number, 3)), _span(columns, _halton(1 + number, 5))
        if (tile := Box(range(z, z + 1), y, x)) not in tiles:
            tiles[tile] = mask is None or mask.inside(tile) is not False
            pixels += tile.size * tiles[tile]
        if pixels >= wanted:
            break
    return sorted((tile for tile in tiles if tiles[tile]), key=lambda tile: tile.start)


def _edges(axis: range, side_px: int, step_px: int) -> list[int]:
    """Of parts that are about equal, and meet on multiples of `step_px`."""
    count = max(1, len(axis) // round_up(side_px, step_px))
    inner = (round((axis.start + len(axis) * n / count) / step_px) for n in range(1, count))
    return sorted({axis.start, *(edge * step_px for edge in inner), axis.stop})


def _span(edges: list[int], share: float) -> range:
    after = bisect_right(edges, edges[0] + share * (edges[-1] - edges[0]))
    return range(edges[after - 1], edges[after])


def _halton(number: int, base: int) -> float:
    """A sequence in [0, 1) in which each new number falls into one of the widest gaps so far."""
    value, scale = 0.0, 1.0
    while number:
        number, digit = divmod(number, base)
        scale /= base
        value += digit * scale
    return value
