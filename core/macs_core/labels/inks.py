"""Sorts the pixels of a saved label into inks: the few paints that the annotator used.

An ink has a name: "0", "grey" and "white" for the ends and the middle of a mask's scale; any other
stored value as a number; a hue such as "red"; or one of the three names below. Near values, soft
edges and the noise of JPEG all go to the ink that they stand for.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from macs_core.errors import require
from macs_core.types import Array, Bytes, Mask
from macs_core.volumes.volume import alpha_channel, colour_channels

BLACK, GREY, WHITE = "0", "grey", "white"
TRANSPARENT = "transparent"
"""Nothing was painted: alpha is low, the value is NaN, or the EM image itself shows through."""
BLURRED = "blurred"
"""Midway between two inks."""
HUES = ("red", "yellow", "green", "cyan", "blue", "magenta")

NEAR = 0.12
"""A value within this share of the scale from black, grey or white is that ink."""
LARGEST_CODE = 16
"""A file whose values stay below this holds numbers for classes or neurons, not grey levels."""
STRAY_PX = 8
"""So few pixels do not set the scale."""
MAX_HALF_TONES = 0.5
"""With a larger share between the inks, a file is an image, or blurred beyond reading."""


@dataclass
class Painting:
    index: Array
    """For each pixel, the position of its ink in `names`."""
    names: list[str]
    aliases: dict[str, str] = field(default_factory=dict)
    """From stored values to the names of their inks, where those differ."""

    def where(self, *names: str) -> Mask:
        marked: Mask = np.isin(self.names, names)[self.index]
        return marked

    def add(self, name: str, where: Mask) -> None:
        if where.any():
            if name not in self.names:
                self.names.append(name)
            self.index[where] = self.names.index(name)


def find_inks(values: Array, grey: Bytes) -> Painting:
    """`values` is (y, x) or (y, x, channel), and `grey` the image that it labels.

    A `MacsError` from here goes on from the file's name: "… is an image".
    """
    empty, colours = np.zeros(grey.shape, bool), dict[str, Mask]()
    if values.ndim == 3:
        alpha, values = alpha_channel(values), colour_channels(values)
        if alpha is not None and alpha.min() < alpha.max():
            empty = alpha < alpha.max() / 2
        elif alpha is not None and not alpha.any() and (values == values[0, 0]).all():
            empty[:] = True
        if _is_many_colours(values[~empty], values):
            values = values.astype(np.int64) @ [1 << 32, 1 << 16, 1]
        else:
            colours, values = _colours(values, ~empty), values.max(-1)
    if values.dtype.kind == "f":
        empty = empty | ~np.isfinite(values)
    plain = ~np.any([empty, *colours.values()], axis=0)
    if _shows_the_image(values, grey, plain):
        require(colours, "is the EM image itself, so it is an image and not a mask.")
        empty, plain = empty | plain, np.zeros_like(plain)
    # Beside colours, grey levels keep their full scale, even if only JPEG's noise is left of them.
    full = float(values[~plain & ~empty].max()) if colours else None
    painting = _grey_inks(values if plain.all() else np.where(plain, values, 0), plain, full)
    for name, where in (colours | {TRANSPARENT: empty}).items():
        painting.add(name, where)
    return painting


def _is_many_colours(painted: Array, rgb: Array) -> bool:
    """Neuron ids, each saved as a colour of its own."""
    if rgb.shape[-1] == 1 or (painted == painted[:, :1]).all():
        return False
    return len(_flat_values(rgb.astype(np.int64) @ [1 << 32, 1 << 16, 1])) > len(HUES) and bool(
        (rgb[:, 1:] == rgb[:, :-1]).all(-1).mean() > 0.8
    )


def _colours(rgb: Array, painted: Mask) -> dict[str, Mask]:
    """The strokes of each hue, and the pixels where a stroke fades into its surroundings."""
    if rgb.shape[-1] == 1:
        return {}
    real = np.nan_to_num(rgb.astype(np.float32))
    chroma = (real.max(-1) - real.min(-1)) * painted
    vivid = chroma > max(0.15 * float(real.max()), LARGEST_CODE * (rgb.dtype.kind != "f"))
    if not vivid.any():
        return {}
    red, green, blue = np.moveaxis(real, -1, 0)
    angle = np.arctan2(3**0.5 * (green - blue), 2 * red - green - blue)
    sector = np.round(angle / (np.pi / 3)).astype(int) % len(HUES)
    found, fading = {}, np.zeros_like(vivid)
    for number in np.unique(sector[vivid]).tolist():
        own = vivid & (sector == number)
        # JPEG leaves false hues along an edge, but never as strong as a real stroke's.
        full = max(np.percentile(chroma[own], 90), 0.6 * np.percentile(chroma[vivid], 90))
        found[HUES[number]] = own & (chroma >= 0.55 * full)
        fading |= own & (chroma < 0.55 * full) & (chroma > 0.2 * full)
    return found | {BLURRED: fading}


def _shows_the_image(values: Array, grey: Bytes, plain: Mask) -> bool:
    """A mask follows its image's membranes, but only a copy of the image shares its noise too."""
    both = (plain[:, 2:] & plain[:, 1:-1] & plain[:, :-2])[::4]
    a, b = (np.diff(np.nan_to_num(v[::4].astype(float)), 2)[both] for v in (values, grey))
    return bool((a != 0).sum() > both.sum() / 2 and abs(a @ b) > 0.6 * np.sqrt((a @ a) * (b @ b)))


def _flat_values(values: Array) -> dict[float, int]:
    """The values that were painted as areas, with their counts. Those of a soft edge are not."""
    corner = values[:-1, :-1]
    flat = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    counts = _counts(values)
    return {v: counts[v] for v, n in _counts(corner[flat]).items() if n >= max(4, 0.25 * counts[v])}


def _counts(values: Array) -> dict[float, int]:
    if values.dtype in (np.uint8, np.uint16):  # Counting is far quicker than sorting.
        counts = np.bincount(values.ravel())
        return {v: int(counts[v]) for v in np.flatnonzero(counts).tolist()}
    return dict(
        zip(*(part.tolist() for part in np.unique(values, return_counts=True)), strict=True)
    )


def _grey_inks(values: Array, plain: Mask, full: float | None) -> Painting:
    counts, flat = _counts(values), _flat_values(values)
    ordered = list(counts)
    top = ordered[::-1][
        int(np.searchsorted(np.cumsum([*counts.values()][::-1]), min(STRAY_PX, values.size)))
    ]
    top = full if full and len(counts) > LARGEST_CODE and top < 0.75 * full else top
    whole = all(float(value).is_integer() for value in ordered)
    scales = (255, 65535) if whole else (1, 255, 65535)
    white = next((s for s in scales if min(abs(top / s - 1), abs(top / s - 0.5)) <= NEAR), None)
    own = [v for v in flat if not white or min(abs(v / white - a) for a in (0, 0.5, 1)) > NEAR]
    crisp = len(counts) <= 3 or sum(flat.values()) > 0.95 * values.size

    if whole and (len(own) >= 3 + (not crisp) or (not white and (crisp or top <= LARGEST_CODE))):
        require(
            (values[:, 1:] == values[:, :-1]).mean() > 0.6,
            f"holds {len(counts)} values in no clear areas, so it is an image and not a mask.",
        )
        index = np.searchsorted(np.array(ordered, values.dtype), values)
        return Painting(index, [str(int(value)) for value in ordered])

    # Some editors keep black and white a little inside the range, and blur dims thin strokes.
    scale = white if white and top < 0.75 * white else top or 1
    low = min(ordered[0], 0) if ordered[0] < -0.4 * abs(scale) else 0
    level = (values.astype(np.float32) - low) / (scale - low)
    painting = Painting((level > 3 / 8).astype(np.uint8) + (level >= 5 / 8), [BLACK, GREY, WHITE])
    if len(counts) > len(flat):
        _mend_soft_areas(painting, level, plain, len(counts))
    for value in own * crisp + _faint_strokes(values, counts, NEAR * scale):
        painting.add(f"{value:g}", values == value)
    named = {f"{v:g}": painting.names[painting.index[values == v][0]] for v in list(flat)[:16]}
    painting.aliases = {"255": WHITE, "128": GREY, "127": GREY} | named
    return painting


def _mend_soft_areas(painting: Painting, level: Array, plain: Mask, count: int) -> None:
    """A wide area of any middling grey is the grey ink, although noise hides its exact value."""
    between = (level > NEAR) & (level < 1 - NEAR)
    smooth = ndimage.uniform_filter(level, 3)
    even = ndimage.maximum_filter(smooth, 5) - ndimage.minimum_filter(smooth, 5) < NEAR
    area = ndimage.maximum_filter(even & ndimage.minimum_filter(between, 5), 7) & between
    require(
        (between & plain & ~area).sum() <= MAX_HALF_TONES * (plain & ~area).sum() + STRAY_PX,
        f"holds {count} grey levels with no clear black and white, so it is an image and not a "
        "mask, or too blurred to read.",
    )
    painting.add(BLURRED, painting.where(GREY) & ~area)
    painting.add(GREY, area)


def _faint_strokes(values: Array, counts: dict[float, int], darkest: float) -> list[float]:
    """Values next to black that are strokes and not noise, such as 1 on a mask of 255."""
    dark = {value: count for value, count in counts.items() if abs(value) <= darkest}
    if len(counts) > LARGEST_CODE or len(dark) < 2:
        return []
    black, strokes = max(dark, key=dark.__getitem__), []
    pairs = [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1])]
    for value in (v for v, count in dark.items() if v not in (0, black) and count > STRAY_PX):
        beside = np.concatenate([b[(a == value) & (np.abs(b) <= darkest)] for a, b in pairs])
        by_chance = dark[value] / sum(dark.values())
        if len(beside) and (beside == value).mean() > by_chance + 0.3:
            strokes.append(value)
    return strokes
