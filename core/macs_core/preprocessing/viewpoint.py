"""Decides at which scale, and which way up, a model sees a volume.

Where the user and the file leave that open, the default model is shown a few pieces of the tissue
at several scales and in both polarities, and the view in which it does best wins.
`benchmarks/robustness.py` measures the outcome.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from macs_core.box import Box
from macs_core.errors import explained, needs_extra, require_choice
from macs_core.grid import pad_to, repeat
from macs_core.models.folder import Model, open_model
from macs_core.models.graph import POOL_PX, PROBABILITY, VARIANCE, Runner, on_tiles, run_image
from macs_core.models.manifest import MAX_ENLARGING, MAX_RESAMPLING
from macs_core.preprocessing.prepared import Prepared
from macs_core.preprocessing.survey import Survey, survey
from macs_core.preprocessing.tissue import SQUARE_PX
from macs_core.preprocessing.view import View
from macs_core.progress import log
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Array
from macs_core.volumes import Volume, open_volume

MEMBRANES = ("auto", "dark", "bright")
PIECES = 6
"""Enough to see several kinds of tissue, and few enough to take a fifth of a second."""
PIECE_PX = 384
"""The side of a piece. It is larger where the model sees it binned by 4 or more."""
SMALLEST_PX = 48
"""A scale that leaves less of an image than this is not tried."""
HANDICAP = {0.25: 0.1, 0.5: 0.1, 1: 0, 2: 0.2, 4: 0.6, 8: 1.4, 16: 2.2}
"""By how much a scale must beat the volume's own in `Showing.fit`, so that a near tie means no
resampling. These and the fit's exponents suit one default model. They were chosen on the `val`
splits, resized to pixels of 1.5–20 nm."""
FLAT_FIT = 0.1
"""Far from the best scale the fit hardly changes, so a first step may lose this much."""
GUIDE_NM = (3, 8)
"""At the scale that the default model chooses, pixels measure about this much."""
OTHER_MODEL_HANDICAP = 0.2
"""The rule was tuned for the default model, so others leave their usual scale less readily."""
CLEAR_POLARITY = 1.3
"""The ratio of the two polarities' doubts beyond which no further scale is tried."""

_P = np.arange(256).clip(0.25, 254.75) / 255
_ENTROPY = -_P * np.log(_P) - (1 - _P) * np.log(1 - _P)


class Showing(NamedTuple):
    """How a model did on the pieces in one view."""

    doubt: float
    """Σ entropy / Σ p. It is much higher if membranes are bright than if they are dark."""
    fit: float
    """The logarithm of response × outline / doubt^0.15, which peaks near the best scale.

    The response is the Laplace variance: a weighted sum of the squared features, which are strong
    on tissue like the model's own. The outline is the mean gradient of p. Doubt alone would favour
    enlarged images, whose blur calms the model.
    """


Show = Callable[[float, bool], Showing]
"""From a scale, and whether to invert, to how a model does."""


def choose_viewpoint(
    volumes: Sequence[Volume],
    model: Model,
    pixel_size_nm: float | None,
    membranes: str,
    first: Survey | None = None,
) -> Survey:
    """The survey of `volumes` as `model` should see them. Says what it chose."""
    require_choice("--membranes", membranes, MEMBRANES)
    resampling = model.manifest.resampling(pixel_size_nm)
    whole, bright = first or survey(volumes, resampling), membranes == "bright"
    if not pixel_size_nm or membranes == "auto":
        guide, pieces = open_model(), _Pieces(volumes, whole)
        show = pieces.judge(guide)
        if membranes == "auto":
            size = pixel_size_nm and pixel_size_nm * resampling
            own = resampling * guide.manifest.nearest_resampling(size) if size else None
            bright = _is_bright(show, pieces, own)
        if not pixel_size_nm:
            resampling = _best_scale(lambda f: show(f, bright).fit, pieces)
            if model.identity != guide.identity:
                its = pieces.judge(model)
                resampling = _scale_for(model, resampling, lambda f: its(f, bright).fit, pieces)
    _announce(volumes[0], pixel_size_nm, resampling, bright and membranes == "auto")
    whole = whole if resampling == whole.resampling else survey(volumes, resampling)
    return whole.inverted() if bright else whole


def has_bright_membranes(volumes: Sequence[Volume], whole: Survey) -> bool:
    """For images that are used at their own scale, whatever it is."""
    pieces = _Pieces(volumes, whole)
    return _is_bright(pieces.judge(open_model()), pieces, None)


def _is_bright(show: Show, pieces: "_Pieces", known_scale: float | None) -> bool:
    """Compares the doubt in each polarity at its best scale. A noisy image needs binning."""
    scale = known_scale or 1
    for steps in (1, 2), (0.5, 1, 2, 4):
        scales = pieces.possible(scale * step for step in steps)
        dark, bright = (min(show(f, inverted).doubt for f in scales) for inverted in (False, True))
        if max(dark, bright) > CLEAR_POLARITY * min(dark, bright):
            break
    return bright < dark


def _best_scale(fit: Callable[[float], float], pieces: "_Pieces") -> float:
    tried = [1.0]
    for step in 2, 0.5:  # Go on in each direction until the fit falls.
        last, bar = 1.0, fit(1) - FLAT_FIT
        while pieces.possible([last * step], or_else=()) and fit(last * step) > bar:
            tried.append(last := last * step)
            bar = fit(last)
    return max(tried, key=lambda resampling: fit(resampling) - HANDICAP[resampling])


def _scale_for(
    model: Model, guides: float, fit: Callable[[float], float], pieces: "_Pieces"
) -> float:
    """`model` keeps its usual scale, or takes the one implied by the default model's, `guides`."""
    manifest, usual = model.manifest, model.manifest.resampling(None)
    implied = guides
    if manifest.pixel_size_range_nm:
        finest, coarsest = (nm / guides for nm in GUIDE_NM)
        implied = manifest.nearest_resampling(math.sqrt(finest * coarsest))
        low, high = manifest.pixel_size_range_nm
        # Without a Laplace head the fit favours enlarging, so it cannot settle a doubtful case.
        if VARIANCE not in manifest.outputs and low <= coarsest and finest <= high:
            return usual
    if implied == usual or not pieces.possible([implied], or_else=()):
        return usual
    return implied if fit(implied) > fit(usual) + OTHER_MODEL_HANDICAP else usual


def _announce(volume: Volume, size: float | None, resampling: float, found_bright: bool) -> None:
    if size and resampling != 1:
        log.info("Pixels of %g nm are resampled to %g nm for the model.", size, size * resampling)
    elif not size:
        log.info(
            "%s has no pixel size. The model does best with it %s; --pixel-size overrides this.",
            volume.name,
            describe_resampling(resampling),
        )
    if found_bright:
        log.info(
            "Membranes are bright, so the volume is inverted; --membranes dark overrides this."
        )


def describe_resampling(resampling: float) -> str:
    if resampling == 1:
        return "as it is"
    return f"binned by {resampling:g}" if resampling > 1 else f"enlarged {1 / resampling:g} times"


class _Pieces:
    """A few pieces of a volume's tissue, at any scale. Each scale shows the same places."""

    def __init__(self, volumes: Sequence[Volume], whole: Survey) -> None:
        picks = np.unique(((np.arange(PIECES) + 0.5) / PIECES * len(whole.places)).astype(int))
        self._places = [(volumes[i], box) for i, box in (whole.places[n] for n in picks)]
        self._side = min(min(volume.shape[1:]) for volume, _ in self._places)
        self._whole, self._raw, self._tiles = whole, cache(self._read), cache(self._prepare)

    def possible(
        self, resamplings: Iterable[float], or_else: Iterable[float] = (1,)
    ) -> list[float]:
        """Those that are allowed, and that leave enough of an image to judge."""
        allowed = (f for f in resamplings if 1 / MAX_ENLARGING <= f <= MAX_RESAMPLING)
        return [f for f in allowed if f <= 1 or self._side / f >= SMALLEST_PX] or list(or_else)

    def judge(self, model: Model) -> Show:
        """The model is opened when it is first needed."""
        runner = cache(partial(_open_probe, model))

        @cache
        def show(resampling: float, inverted: bool) -> Showing:
            sums = partial(_sums, runner(), model.manifest.stride_px, inverted)
            return _showing(ordered_map(sums, self._tiles(resampling), usable_cores()))

        return show

    def _read(self, side: int) -> list[Array]:
        boxes = {}
        for volume, box in self._places:
            y, x = (
                min(max(axis[len(axis) // 2] - side // 2, 0), max(length - side, 0))
                for axis, length in zip(box.axes[1:], volume.shape[1:], strict=True)
            )
            boxes[id(volume), Box.at((box.z.start, y, x), (1, side, side)) & volume.box] = volume
        return [volume.read(box)[0] for (_, box), volume in boxes.items()]

    def _prepare(self, resampling: float) -> list[Prepared]:
        """Just as a job would prepare it, so that padding and dim tiles mislead neither."""

        def one(raw: Array) -> Prepared:
            kept = int(2 * PIECE_PX * resampling)
            top, left = (max(n - kept, 0) // 2 for n in raw.shape)
            piece = open_volume(raw[top : top + kept, left : left + kept])
            return View(piece, replace(self._whole, resampling=resampling)).read(piece.box)

        raws = self._raw(PIECE_PX * max(1, int(resampling) // 2))
        return list(ordered_map(one, raws, usable_cores()))


def _open_probe(model: Model) -> Runner:
    """In float32 on the CPU, so that all machines choose alike."""
    from macs_core.models.cpu import CpuRunner

    outputs = [name for name in (PROBABILITY, VARIANCE) if name in model.manifest.outputs]

    graph, tile_px = model.graph("float32"), model.manifest.tile_px
    with explained(f"Cannot run {model.manifest.name} to choose the scale and polarity"):
        try:
            runner = on_tiles(CpuRunner(graph, outputs, usable_cores()), tile_px)
            run_image(runner, np.zeros((model.manifest.stride_px,) * 2, np.uint8))
            return runner
        except RuntimeError:  # Without AVX2, OpenVINO refuses float32 and gets int8 wrong.
            with needs_extra("onnxruntime"):
                import onnxruntime
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return on_tiles(lambda x: dict(zip(outputs, session.run(outputs, x), strict=True)), tile_px)


def _sums(runner: Runner, stride_px: int, inverted: bool, prepared: Prepared) -> Array:
    """Over the tile's tissue: its area, and the entropy, probability, outline and response."""
    height, width = prepared.grey.shape
    outputs = run_image(runner, pad_to(~prepared.grey if inverted else prepared.grey, stride_px))
    # At a coarse scale, a dim tile is too small to get its own levels, and would excite the model.
    tissue = prepared.tissue & ~(prepared.odd & ~prepared.in_odd_tile)
    tissue = tissue if tissue.any() else ~prepared.squares.empty
    p, wanted = outputs[PROBABILITY][:height, :width], repeat(tissue, SQUARE_PX // 4)
    here, right, below = (p[y::4, x::4][wanted].astype(int) for y, x in ((1, 1), (1, 2), (2, 1)))
    outline = np.abs(right - here).sum() + np.abs(below - here).sum()
    response = math.nan
    if VARIANCE in outputs:
        pooled = outputs[VARIANCE][: height // POOL_PX, : width // POOL_PX]
        response = pooled[repeat(tissue, SQUARE_PX // POOL_PX)].sum() * (POOL_PX // 4) ** 2
    return np.array([len(here), _ENTROPY[here].sum(), _P[here].sum(), outline, response])


def _showing(pieces: Iterable[Array]) -> Showing:
    area, *sums = np.sum(list(pieces), axis=0).clip(1e-9).tolist()
    entropy, probability, outline, response = (total / area for total in sums)
    doubt = entropy / probability
    if math.isnan(response):  # Ensembles and imports have no Laplace head.
        return Showing(doubt, -math.log(doubt))
    return Showing(doubt, math.log(response * outline / doubt**0.15))
