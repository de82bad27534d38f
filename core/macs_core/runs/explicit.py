"""Labels that were written with their meaning known, and so are never guessed at.

One is an ordinary label file of 255, 0 and 128, with a digest of its pixels in its description. An
editor that changes it drops or outdates the digest, and then it is read like any other label.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import tifffile

from macs_core.staging import whole_file
from macs_core.types import Bytes

MEANING = "255: membrane; 0: not membrane; 128: not judged"


def write_explicit(path: Path, label: Bytes) -> None:
    with whole_file(path) as draft:
        tifffile.imwrite(
            draft, label, photometric="minisblack", description=_description(label), metadata=None
        )


def read_explicit(path: Path) -> Bytes | None:
    with suppress(ValueError, OSError), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.description.startswith(MEANING):
            label = page.asarray()
            return label if page.description == _description(label) else None
    return None


def _description(label: Bytes) -> str:
    return f"{MEANING}; SHA-256 {hashlib.sha256(label.tobytes()).hexdigest()}"
