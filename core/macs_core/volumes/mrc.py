"""MRC."""

import math
import warnings
from pathlib import Path

import mrcfile
import numpy as np

from macs_core.errors import require
from macs_core.volumes.spacing import spacing_of
from macs_core.volumes.volume import Volume, by_section, identify_files, read_raw

HEADER_BYTES = 1024


def open_mrc(path: Path) -> Volume:
    # Older programs leave out the format's marks and the byte order. Each earns a warning.
    with (
        warnings.catch_warnings(action="ignore"),
        mrcfile.open(path, header_only=True, permissive=True) as file,
    ):
        header, voxel = file.header, file.voxel_size
    dtype = mrcfile.utils.data_dtype_from_header(header)
    shape = int(header.nz), int(header.ny), int(header.nx)
    start, section = HEADER_BYTES + int(header.nsymbt), math.prod(shape[1:]) * dtype.itemsize
    require(
        start + shape[0] * section <= path.stat().st_size,
        f"{path} is truncated or its header is damaged: it is too short for a shape of {shape}.",
    )
    notes = []
    if dtype == np.int8 and min(shape) > 0:
        # The standard says signed, but many programs store 0–255. Read the wrong way, values
        # wrap around, so the right way is the smoother one.
        rows = np.memmap(path, dtype, "r", start, (shape[0] * shape[1], shape[2]))
        sample = rows[:: 1 + len(rows) // 256]
        signed, unsigned = (np.abs(np.diff(sample.view(t).astype(int))).sum() for t in ("i1", "u1"))
        if unsigned < signed:
            dtype, notes = np.dtype(np.uint8), ["Its bytes (mode 0) are read as unsigned."]
    return Volume(
        str(path),
        "MRC",
        shape,
        dtype,
        (1, 1, 1),
        by_section(lambda z, box: read_raw(path, start + z * section, dtype, shape[1:], box)),
        lambda: identify_files([path]),
        spacing_of([float(voxel[axis]) for axis in "zyx"], "angstrom"),
        notes=notes,
    )
