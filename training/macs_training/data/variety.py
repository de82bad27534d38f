"""Draws into a labelled crop what other tissue has and the training data may lack.

A network that has seen three volumes takes any dark outline for a membrane, and misses every faint
one. Each change here keeps the label right. Grey levels are normalised ones, in which cytoplasm is
near 150 and a membrane near 70. The ranges were set by eye, and the whole was checked on `val`.
"""

from collections.abc import Callable
from functools import cache

import bioimage_cpp as bic
import numpy as np
from scipy import ndimage

from macs_core.types import Array, Bytes, Mask

NOISE_PX = 512


@cache
def _noise(sigma_px: float) -> Array:
    """Smooth noise of unit variance. Crops take windows of it, which is quicker than making it."""
    white = np.random.default_rng(round(10 * sigma_px)).normal(size=(NOISE_PX, NOISE_PX))
    smooth = ndimage.gaussian_filter(white, sigma_px, mode="wrap")
    return np.asarray(smooth / smooth.std(), np.float32)


def _blur(values: Array, sigma_px: float) -> Array:
    return np.asarray(bic.filters.gaussian_smoothing(values.astype(np.float32), sigma_px))


def _depth(inside: Mask) -> Array:
    """Each pixel's distance from the nearest one that is not `inside`."""
    return np.asarray(bic.distance.distance_transform(inside).clip(max=200), np.float32)


def _ramp(values: Array) -> Array:
    """A soft edge: 0 below 0, and 1 above 1."""
    return values.clip(0, 1)


class Canvas:
    """One crop, with what is known about its cells."""

    def __init__(self, crop: Bytes, rng: np.random.Generator) -> None:
        self.rng, self.side = rng, crop.shape[-1]
        self.grey, self.target = crop[:2].astype(np.float32)
        self.inside = (crop[1] < 128) & (crop[2] > 127)
        self.depth = _depth(self.inside)
        self.cells = bic.segmentation.label(self.inside)
        self.y, self.x = np.indices((self.side, self.side), np.float32)

    def noise(self, sigma_px: float) -> Array:
        top, left = self.rng.integers(NOISE_PX - self.side + 1, size=2)
        return _noise(sigma_px)[top : top + self.side, left : left + self.side]

    def some_cells(self, share: float) -> Mask:
        chosen = self.rng.random(int(self.cells.max()) + 1) < share
        return np.asarray(chosen[self.cells] & self.inside)

    def deep_point(self, depth_px: float) -> tuple[int, int] | None:
        """A random place that lies at least so far inside a cell."""
        places = np.flatnonzero(self.depth >= depth_px)
        return divmod(int(self.rng.choice(places)), self.side) if len(places) else None

    def axes(self, y: int = 0, x: int = 0) -> tuple[Array, Array]:
        """Coordinates around a point, turned at random."""
        angle = self.rng.uniform(0, np.pi)
        cos, sin, dy, dx = float(np.cos(angle)), float(np.sin(angle)), self.y - y, self.x - x
        return dx * cos + dy * sin, dy * cos - dx * sin

    def paint(self, opacity: Array, look: Array | float) -> None:
        self.grey += opacity * (look - self.grey)

    def mark_membrane(self, opacity: Array) -> None:
        np.maximum(self.target, 255 * opacity, out=self.target)
        self.inside &= opacity < 0.5
        self.depth = _depth(self.inside)


def myelin(c: Canvas) -> None:
    """A thick dark sheath with faint layers, inside the outline of one large cell."""
    if place := c.deep_point(12):
        uniform, cell = c.rng.uniform, c.cells == c.cells[place]
        thickness = uniform(0.3, 0.7) * min(float(c.depth[cell].max()), 45)
        inner = _ramp(thickness * (1 + 0.15 * c.noise(12)) - c.depth) * cell
        sheath = np.maximum(inner, _ramp(4 - _depth(~cell)) * (c.target > 0))
        layers = uniform(0, 12) * np.sin(c.depth * uniform(0.8, 2.5))
        c.paint(_blur(sheath, 1.0), uniform(-10, 60) + layers + uniform(0, 10) * c.noise(2))
        c.mark_membrane(sheath)


def wide_membranes(c: Canvas) -> None:
    """Membranes swell in places, as they do where they are cut at a slant or hold a cleft."""
    uniform = c.rng.uniform
    swelling = uniform(2, 6) * _ramp(c.noise(16) + uniform(-0.7, 0.5))
    band = _ramp(swelling + 1 - c.depth) * _ramp(swelling)
    look = uniform(60, 110) + uniform(3, 14) * c.noise(1) + uniform(0, 12) * c.noise(2)
    c.paint(_blur(band, 1.2), look)
    c.mark_membrane(band)


def dark_cells(c: Canvas) -> None:
    """Some cells are darker and grainier than their neighbours, as glia are."""
    uniform = c.rng.uniform
    change = uniform(-50, 10) + uniform(0, 20) * c.noise(c.rng.choice([1, 2]))
    c.grey += _blur(c.some_cells(0.35), 1.5) * change


def mitochondrion(c: Canvas) -> None:
    """A dark body with a rim and cristae, which may press against its cell's membrane."""
    if place := c.deep_point(7):
        uniform, (along, across) = c.rng.uniform, c.axes(*place)
        radius = min(float(c.depth[place]) * uniform(0.7, 1.8), 45)
        inward = radius - np.hypot(along / uniform(1, 2.2), across) + 0.08 * radius * c.noise(8)
        inward = np.minimum(inward, _blur(c.depth, 2.0) - uniform(0.5, 4))
        inward[c.cells != c.cells[place]] = -1
        stripes = np.sin(c.axes()[0] * uniform(0.35, 1) + uniform(0.3, 2) * c.noise(8))
        cristae = uniform(0, 90) * _ramp(stripes + 0.5 * c.noise(4) - uniform(0, 1))
        rim = _ramp(uniform(2, 5) - inward)
        body = uniform(35, 115) + cristae + uniform(3, 16) * c.noise(c.rng.choice([1, 2]))
        c.paint(_ramp(inward / 1.5), body + rim * uniform(0, 1) * (uniform(30, 80) - body))


def vesicles(c: Canvas) -> None:
    """Small rings or dense dots, which crowd some cells."""
    uniform, radius = c.rng.uniform, c.rng.uniform(1.5, 6)
    chance = uniform(0.02, 0.12) / radius**2 * (c.noise(16) > uniform(-1.5, 0.5))
    centres = (c.rng.random(c.grey.shape, np.float32) < chance) & (c.depth > radius)
    distance = _depth(~(centres & c.some_cells(0.6)))
    hollow = c.rng.random() < 0.6
    outside = np.abs(distance - radius) if hollow else (distance - 0.7 * radius).clip(0)
    c.paint(uniform(0.4, 0.9) * _ramp(1.3 - outside / uniform(1, 2)), uniform(40, 90))


def filaments(c: Canvas) -> None:
    """Streaks and short tubes inside cells, such as microtubules and reticulum."""
    uniform = c.rng.uniform
    lines = np.sin(c.axes()[0] * uniform(0.25, 0.9) + uniform(0.3, 2) * c.noise(16))
    broken = _ramp(c.noise(c.rng.choice([4, 8])) + uniform(-0.5, 0.7))
    opacity = _ramp(2.5 * lines - 1.3) * broken * _ramp(c.depth / 3 - 1)
    c.paint(uniform(0.25, 0.7) * opacity, 70)


def density(c: Canvas) -> None:
    """A dark cloud that belongs to no membrane, such as a synapse's or a spot of stain."""
    if place := c.deep_point(3):
        uniform, (along, across) = c.rng.uniform, c.axes(*place)
        distance = np.hypot(along / uniform(1, 2.5), across) / uniform(5, 16)
        cloud = _ramp(1.5 - distance + 0.2 * c.noise(4))
        c.paint(uniform(0.5, 0.9) * cloud, uniform(20, 70) + 10 * c.noise(1))


def thin_membranes(c: Canvas) -> None:
    """Dark lines become thinner, in places or everywhere."""
    brightest = ndimage.maximum_filter(c.grey, 3)
    thinner = brightest - (brightest - c.grey)[c.inside].mean()
    c.paint(_ramp(c.noise(16) + c.rng.uniform(0, 1.5)) * c.rng.uniform(0.5, 1), thinner)


def faint_membranes(c: Canvas) -> None:
    """Membranes fade over long stretches, or vanish over short ones."""
    uniform = c.rng.uniform
    if c.rng.random() < 0.5:
        fading = uniform(0.3, 0.7) * _ramp(c.noise(16) + uniform(-0.3, 1))
    else:
        fading = uniform(0.7, 1) * _ramp(2 * (c.noise(4) - uniform(0.7, 1.3)))
    cytoplasm = _blur(c.grey * c.inside, 4.0) / (_blur(c.inside, 4.0) + 1e-3)
    missing = (cytoplasm - _blur(c.grey, 1.0)).clip(0)
    c.grey += fading * missing * _ramp(2 - c.depth / 2)


def transplant(c: Canvas, donor: Bytes) -> None:
    """Real organelles from another crop, wherever both crops are well inside a cell."""
    donated = _depth((donor[1] < 128) & (donor[2] > 127))
    opacity = _ramp(np.minimum(c.depth, donated) / 4 - 0.5)
    if (cytoplasm := donor[0][donated > 2]).size:
        # Their brighter halves match, so that only the organelles show.
        shift = np.percentile(c.grey[c.inside], 70) - np.percentile(cytoplasm, 70)
        c.paint(opacity, donor[0] + np.float32(shift))


CHANCES: dict[Callable[[Canvas], None], float] = {
    thin_membranes: 0.15,
    faint_membranes: 0.35,
    dark_cells: 0.25,
    wide_membranes: 0.2,
    myelin: 0.08,
    vesicles: 0.25,
    filaments: 0.15,
    mitochondrion: 0.3,
    density: 0.15,
}
TRANSPLANT_CHANCE = 0.2


def vary(crop: Bytes, donor: Callable[[], Bytes], rng: np.random.Generator) -> None:
    """Changes `crop` (grey, target and judged) in place. `donor` makes another crop."""
    canvas = Canvas(crop, rng)
    if canvas.inside.any() and rng.random() < TRANSPLANT_CHANCE:
        transplant(canvas, donor())
    for change, chance in CHANCES.items():
        if rng.random() < chance and canvas.inside.any():
            change(canvas)
    crop[0], crop[1] = canvas.grey.clip(0, 255), canvas.target
