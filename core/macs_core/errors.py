"""Errors that a user can put right. The command line prints them and exits 2."""

import errno
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class MacsError(Exception):
    """Its message names the cause and, where there is one, the remedy."""


class NoPatches(MacsError):
    """Nothing is left to queue."""


class BadVolume(MacsError):
    """The fault lies in one volume and will be there next time too, so a batch may skip it."""


class Busy(MacsError):
    """Another job is writing the same output."""


class TransientError(MacsError):
    """The machine or the network failed. The same job may well succeed when it is run again."""


SAME_FILES = "Every node needs the same files at the same paths."

_LASTING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EINVAL, errno.EOVERFLOW)
"""Errors of the system that will come again: a wrong path, or no permission."""
_TENSORSTORE_OUTAGE = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED")


def is_transient(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno not in _LASTING
    passing = TransientError, MemoryError, ConnectionError, TimeoutError
    return isinstance(error, passing) or bool(_TENSORSTORE_OUTAGE.match(str(error)))


def require(condition: object, message: str) -> None:
    if not condition:
        raise MacsError(message)


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{option} is {value!r}, but must be one of: {', '.join(choices)}.")


@contextmanager
def explained(what: str, kind: type[MacsError] = MacsError) -> Iterator[None]:
    """Turn a file library's failure into an error of `kind` that starts with `what`.

    On damaged input, parsers and codecs raise almost any type, so all are caught.
    """
    try:
        yield
    except MacsError:
        raise
    except Exception as error:
        # tensorstore appends its whole configuration in square brackets.
        reason = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
        kind = TransientError if is_transient(error) else kind
        raise kind(f"{what}: {reason or type(error).__name__}") from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports of optional libraries: say which extra brings a missing one."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MacsError(
            f"This needs {error.name}, which comes with the '{extra}' extra. "
            f"In a clone of macs-deploy, run: pip install '.[{extra}]'"
        ) from error
