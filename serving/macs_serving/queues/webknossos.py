"""WEBKNOSSOS: bulk tasks and an NML of boxes for a queue."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from macs_core.errors import require
from macs_core.runs.record import Patch, VolumeRecord


def write(
    folder: Path, volume: VolumeRecord, patches: Sequence[Patch], names: Sequence[str]
) -> None:
    dataset, task_type, project, experience = names
    for text in names:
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
        keys = "id", "topLeftX", "topLeftY", "topLeftZ", "width", "height", "depth"
        box = dict(zip(keys, map(str, (patch.rank, x0, y0, top, *size)), strict=True))
        SubElement(parameters, "userBoundingBox", box, name=patch.stem, isVisible="true")
    indent(things)
    ElementTree(things).write(folder / "queue.nml", "utf-8", xml_declaration=True)
    (folder / "tasks.csv").write_text("".join(lines), "utf-8")
