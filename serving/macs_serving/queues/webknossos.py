"""WEBKNOSSOS: bulk tasks and an NML of boxes on the way out, painted volumes on the way back."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from macs_deploy.core.box import Box
from macs_deploy.core.errors import explained, needs_extra, require
from macs_deploy.core.types import Array
from macs_serving.run import Patch, VolumeRecord


def write(
    folder: Path,
    volume: VolumeRecord,
    patches: Sequence[Patch],
    dataset: str,
    task_type: str,
    project: str,
    experience: str,
) -> None:
    for text in (dataset, task_type, project, experience):
        require(
            re.fullmatch(r"\w[\w .-]*", text),
            f"{text!r} cannot stand in a bulk task, whose fields are not quoted. "
            "Use letters, digits, spaces, dots and dashes.",
        )
    things = Element("things")
    parameters = SubElement(things, "parameters")
    SubElement(parameters, "experiment", name=dataset)
    z, y, x = map(str, volume.spacing_nm)
    SubElement(parameters, "scale", x=x, y=y, z=z, unit="nanometer")
    lines: list[str] = []
    for patch in patches:
        (top, y0, x0), size = volume.in_viewer(patch.box).start, (patch.width, patch.height, 1)
        centre = x0 + patch.width // 2, y0 + patch.height // 2, top
        if not lines:
            SubElement(parameters, "editPosition", dict(zip("xyz", map(str, centre), strict=True)))
        fields = dataset, task_type, experience, 0, *centre, 0, 0, 0, 1, x0, y0, top, *size, project
        lines.append(",".join(map(str, fields)) + "\n")
        names = "id", "topLeftX", "topLeftY", "topLeftZ", "width", "height", "depth"
        box = dict(zip(names, map(str, (patch.rank, x0, y0, top, *size)), strict=True))
        SubElement(parameters, "userBoundingBox", box, name=patch.stem, isVisible="true")
    indent(things)
    ElementTree(things).write(folder / "queue.nml", "utf-8", xml_declaration=True)
    (folder / "tasks.csv").write_text("".join(lines), "utf-8")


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
