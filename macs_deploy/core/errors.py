"""Errors that a user can put right. The command line prints them and exits 2."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class MacsError(Exception):
    """Its message names the cause and, where there is one, the remedy."""


class NoPatches(MacsError):
    """Nothing is left to queue."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise MacsError(message)


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{option} is {value!r}, but must be one of: {', '.join(choices)}.")


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn a file library's failure into a `MacsError` that starts with `what`.

    On damaged input, parsers and codecs raise almost any type, so all are caught.
    """
    try:
        yield
    except MacsError:
        raise
    except Exception as error:
        # tensorstore appends its whole configuration in square brackets.
        reason = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
        raise MacsError(f"{what}: {reason or type(error).__name__}") from error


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
