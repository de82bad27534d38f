"""Hands freed memory back to the system. glibc would keep hundreds of MB, some for each thread."""

import ctypes
import sys

TRIM_BYTES = 16 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_freed = 0


def note_freed(nbytes: int = TRIM_BYTES) -> None:
    """Say that about this much has been freed. Trimming is slow, so it waits for `TRIM_BYTES`."""
    global _freed
    _freed += nbytes
    if _trim and _freed >= TRIM_BYTES:
        _freed = 0
        _trim(0)
