"""Decides at which scale, and which way up, a model sees a volume.

Where the user and the file leave that open, the default model is shown a few pieces of the tissue
at several scales and in both polarities, and the view in which it does best wins.
`benchmarks/robustness.py` measures the outcome.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require_choice
from macs_deploy.core.grid import pad_to, shrink
from macs_deploy.core.intensity import standardise
from macs_deploy.core.model import MAX_ENLARGING, MAX_RESAMPLING, Model, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.runner import PROBABILITY, VARIANCE, Runner, run_image
from macs_deploy.core.survey import Survey, survey, without_nan
from macs_deploy.core.threads import ordered_map, usable_cores
from macs_deploy.core.types import Array, Bytes
from macs_deploy.core.volumes import Volume

MEMBRANES = ("auto", "dark", "bright")
PROBE_OUTPUTS = (PROBABILITY, VARIANCE)
PIECES = 6
PIECE_PX = 384
"""The most that is read of a piece at first, and the most that the model sees of one."""
SMALLEST_PX = 48
HANDICAP = {0.25: 0.15, 0.5: 0.05, 1: 0, 2: 0.1, 4: 0.02, 8: 0.35, 16: 0.6}
"""By how much a scale must beat the volume's own in `Showing.fit`, so that a near tie means no
resampling. Chosen on the `train` and `val` splits, resized to pixels of 1.5–20 nm."""
OTHER_MODEL_HANDICAP = 0.2
"""The rule was tuned for the default model, so others leave their usual scale less readily."""

OpenProbe = Callable[[Model], Runner]

_P = np.arange(256).clip(0.25, 254.75) / 255
_ENTROPY = -_P * np.log(_P) - (1 - _P) * np.log(1 - _P)


class Showing(NamedTuple):
    """How a model did on the pieces in one view."""

    doubt: float
    """Σ entropy / Σ p. It is 0.5–1.2 with dark membranes, and 1.4–2.1 with bright ones."""
    fit: float
    """The logarithm of response × outline^½ / doubt^¼, which peaks at the best scale.

    The response is the Laplace variance: a weighted sum of the squared features, which are strong
    on tissue like the model's own. The outline is the mean gradient of p. Doubt alone would favour
    enlarged images, whose blur calms the model.
    """


def choose_viewpoint(
    volumes: Sequence[Volume],
    model: Model,
    pixel_size_nm: float | None,
    membranes: str,
    open_probe: OpenProbe,
    first: Survey | None = None,
) -> Survey:
    """The survey of `volumes` as `model` should see them. Says what it chose."""
    require_choice("--membranes", membranes, MEMBRANES)
    factor = model.manifest.resampling(pixel_size_nm)
    whole, bright = first or survey(volumes, factor), membranes == "bright"
    if not pixel_size_nm or membranes == "auto":
        guide, pieces = open_model(), _Pieces(volumes, whole)
        show = pieces.shower(open_probe, guide)
        own = guide.manifest.resampling(pixel_size_nm and pixel_size_nm * factor) * factor
        scales = pieces.possible([own, 2 * own] if pixel_size_nm else [0.5, 1, 2, 4])
        if membranes == "auto":
            bright = _is_bright(show, scales)
        if not pixel_size_nm:
            factor = _best_scale(lambda f: show(f, bright).fit, pieces, scales)
            if model.identity != guide.identity:
                its = pieces.shower(open_probe, model)
                factor = _scale_for(model, guide, factor, lambda f: its(f, bright).fit, pieces)
    _announce(volumes[0], pixel_size_nm, factor, bright and membranes == "auto")
    whole = whole if factor == whole.factor else survey(volumes, factor)
    return whole.inverted() if bright else whole


def has_bright_membranes(volumes: Sequence[Volume], whole: Survey, open_probe: OpenProbe) -> bool:
    """For images that are used at their own scale, whatever it is."""
    pieces = _Pieces(volumes, whole)
    return _is_bright(pieces.shower(open_probe, open_model()), pieces.possible([0.5, 1, 2, 4]))


def _is_bright(show: Callable[[float, bool], Showing], scales: Sequence[float]) -> bool:
    dark, bright = (min(show(f, inverted).doubt for f in scales) for inverted in (False, True))
    return bright < dark


def _best_scale(fit: Callable[[float], float], pieces: "_Pieces", scales: list[float]) -> float:
    while True:  # As long as the best is the last one tried, go on in that direction.
        best = max(scales, key=lambda factor: fit(factor) - HANDICAP[factor])
        beyond = pieces.possible([best * 2 if best > 1 else best / 2], or_else=())
        if best == 1 or not beyond or beyond[0] in scales:
            return best
        scales = scales + beyond


def _scale_for(
    model: Model, guide: Model, guides: float, fit: Callable[[float], float], pieces: "_Pieces"
) -> float:
    """Another model chooses between its usual scale and the one that the guide's choice implies."""
    form, usual = model.manifest, model.manifest.resampling(None)
    implied = guides
    if form.pixel_size_nm and guide.manifest.pixel_size_nm:
        implied = form.nearest_resampling(guide.manifest.pixel_size_nm / guides)
    if implied == usual or not pieces.possible([implied], or_else=()):
        return usual
    return implied if fit(implied) > fit(usual) + OTHER_MODEL_HANDICAP else usual


def _announce(volume: Volume, size: float | None, factor: float, found_bright: bool) -> None:
    if size and factor != 1:
        log.info("Pixels of %g nm are resampled to %g nm for the model.", size, size * factor)
    elif not size:
        log.info(
            "%s has no pixel size. The model does best with it %s; --pixel-size overrides this.",
            volume.name,
            describe_resampling(factor),
        )
    if found_bright:
        log.info(
            "Membranes are bright, so the volume is inverted; --membranes dark overrides this."
        )


def describe_resampling(factor: float) -> str:
    if factor == 1:
        return "as it is"
    return f"binned by {factor:g}" if factor > 1 else f"enlarged {1 / factor:g} times"


class _Pieces:
    """A few pieces of a volume's tissue, at any scale. Each scale shows the same places."""

    def __init__(self, volumes: Sequence[Volume], whole: Survey) -> None:
        picks = np.unique(((np.arange(PIECES) + 0.5) / PIECES * len(whole.places)).astype(int))
        self._places = [(volumes[i], box) for i, box in (whole.places[n] for n in picks)]
        self._side = min(min(volume.shape[1:]) for volume, _ in self._places)
        self._raw, self._greys = cache(self._read), cache(self._resample)

    def possible(self, factors: Iterable[float], or_else: Iterable[float] = (1,)) -> list[float]:
        """Those that are allowed, and that leave enough of an image to judge."""
        allowed = (f for f in factors if 1 / MAX_ENLARGING <= f <= MAX_RESAMPLING)
        return [f for f in allowed if f == 1 or self._side / f >= SMALLEST_PX] or list(or_else)

    def shower(self, open_probe: OpenProbe, model: Model) -> Callable[[float, bool], Showing]:
        """From a scale, and whether to invert, to how `model` does. It is opened when needed."""
        opened = cache(lambda: open_probe(model))

        @cache
        def show(factor: float, inverted: bool) -> Showing:
            runner, stride = opened(), model.manifest.stride_px
            greys = [~grey if inverted else grey for grey in self._greys(factor)]
            return _showing(ordered_map(lambda g: _sums(runner, g, stride), greys, usable_cores()))

        return show

    def _read(self, side: int) -> list[Array]:
        def around(volume: Volume, box: Box) -> Array:
            starts = (
                min(max(axis[len(axis) // 2] - side // 2, 0), max(length - side, 0))
                for axis, length in zip(box.axes[1:], volume.shape[1:], strict=True)
            )
            y, x = starts
            piece = Box.at((box.z.start, y, x), (1, side, side)) & volume.box
            return without_nan(volume.read(piece)[0])

        return [around(*place) for place in self._places]

    def _resample(self, factor: float) -> list[Bytes]:
        def one(raw: Array) -> Bytes:
            kept = int(PIECE_PX * factor)
            top, left = (max(n - kept, 0) // 2 for n in raw.shape)
            middle = raw[top : top + kept, left : left + kept].astype(np.float64)
            middle -= middle.mean()  # So that float32 loses nothing of a narrow range.
            return standardise(shrink((middle / (middle.std() or 1)).astype(np.float32), factor))

        return list(map(one, self._raw(PIECE_PX * max(1, int(factor) // 2))))


def _sums(runner: Runner, grey: Bytes, stride_px: int) -> list[float]:
    outputs = run_image(runner, pad_to(grey, stride_px))
    p = outputs[PROBABILITY][: len(grey), : grey.shape[1]]
    counts = np.bincount(p[::2, ::2].ravel(), minlength=256) / p[::2, ::2].size
    outline = sum(np.abs(np.diff(p.astype(np.int16), axis=axis)).mean() for axis in (0, 1))
    response = outputs[VARIANCE].mean() if VARIANCE in outputs else math.nan
    return [counts @ _ENTROPY, counts @ _P, outline, response]


def _showing(pieces: Iterable[list[float]]) -> Showing:
    entropy, probability, outline, response = np.mean(list(pieces), axis=0).tolist()
    doubt = entropy / probability
    if math.isnan(response):  # Ensembles and imports have no Laplace head.
        return Showing(doubt, -math.log(doubt))
    return Showing(doubt, math.log(response * outline**0.5 / doubt**0.25 + 1e-30))
