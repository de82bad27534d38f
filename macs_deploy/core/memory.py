"""glibc keeps what each thread has freed for that thread, which adds up to hundreds of MB."""

import ctypes
import sys

TRIM_BYTES = 16 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_churned = 0


def churned(nbytes: int = TRIM_BYTES) -> None:
    """Note memory that has been replaced; once that is a lot, give what is free to the system."""
    global _churned
    _churned += nbytes
    if _trim and _churned >= TRIM_BYTES:
        _churned = 0
        _trim(0)
