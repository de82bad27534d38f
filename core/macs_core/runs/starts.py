"""What a patch looked like in `annotate` before its first edit."""

from typing import NamedTuple, Self

import numpy as np
import tifffile

from macs_core.errors import explained
from macs_core.runs.folder import Run
from macs_core.runs.record import Patch
from macs_core.staging import whole_file
from macs_core.types import Array, Bytes


class Start(NamedTuple):
    membranes: Bytes
    """255 × the model's probability."""
    segments: Array
    marks: Bytes
    """What was painted already, if the patch had a label from another tool."""
    label: Bytes
    """What accepting it unchanged would give."""

    @classmethod
    def load(cls, run: Run, patch: Patch) -> Self | None:
        if not (path := run.crop("edits", patch)).is_file():
            return None
        with explained(f"{path} is damaged"):
            membranes, segments, marks, label = tifffile.imread(path)
        return cls(membranes.astype("u1"), segments, marks.astype("u1"), label.astype("u1"))

    def save(self, run: Run, patch: Patch) -> None:
        with whole_file(run.crop("edits", patch)) as draft:
            draft.parent.mkdir(exist_ok=True)
            planes = np.array(self, np.int32)
            tifffile.imwrite(
                draft,
                planes,
                photometric="minisblack",
                compression="zlib",
                compressionargs={"level": 1},
            )
