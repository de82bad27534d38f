"""One function for each command. It checks the arguments, stages the output and calls the stages.

Each function imports what it needs when it is called. That keeps `--help` quick, and lets scoring
work without PyTorch. The first line of its docstring is the command's help.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from macs_core.errors import needs_extra

P = ParamSpec("P")
R = TypeVar("R")


def as_list(items: Any) -> list[Any]:
    """For arguments that take one thing or several."""
    return list(items) if isinstance(items, list | tuple) else [] if items is None else [items]


def trains(function: Callable[P, R]) -> Callable[P, R]:
    """For a command that needs PyTorch. All that it calls keeps within its `threads`."""

    @wraps(function)
    def command(*arguments: P.args, **options: P.kwargs) -> R:
        with needs_extra("train"):
            from macs_training.threads import training_threads

            with training_threads(cast(int | None, options.get("threads"))):
                return function(*arguments, **options)

    return command
