"""Painted volumes in an annotation that was downloaded from WEBKNOSSOS."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from macs_core.box import Box
from macs_core.errors import explained, needs_extra, require
from macs_core.types import Array


@contextmanager
def open_download(path: Path) -> Iterator[Callable[[Box], Array]]:
    """Yields a reader of the download's one painted layer, in the viewer's coordinates."""
    with needs_extra("webknossos"):
        import webknossos as wk

    with ExitStack() as stack:
        with explained(f"Cannot read the WEBKNOSSOS download {path}"):
            annotation = wk.Annotation.load(path)
            names = list(annotation.get_volume_layer_names())
            require(
                len(names) == 1, f"{path} has {len(names)} volume layers; it needs exactly one."
            )
            layer = stack.enter_context(annotation.temporary_volume_layer_copy())
            require(wk.Mag(1) in layer.mags, f"{path} has nothing painted at full resolution.")

        def read(box: Box) -> Array:
            with explained(f"Cannot read {path} at {box}"):
                region = wk.BoundingBox(box.start[::-1], box.shape[::-1])
                values: Array = layer.get_mag(1).read(absolute_bounding_box=region)[0, :, :, 0].T
            return values

        yield read
