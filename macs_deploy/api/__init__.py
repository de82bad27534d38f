"""One function for each command. It checks the arguments, stages the output and calls the stages.

Each function imports what it needs when it is called. That keeps `--help` quick, and lets scoring
work without PyTorch. The first line of its docstring is the command's help.
"""

from typing import Any


def as_list(items: Any) -> list[Any]:
    """For arguments that take one thing or several."""
    return list(items) if isinstance(items, list | tuple) else [] if items is None else [items]
