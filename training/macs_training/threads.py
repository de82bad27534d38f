"""How training shares out the cores.

PyTorch splits each operation over a team of threads, and all of them wait for the slowest. If the
team fills the machine, any other job holds up one member, and so every operation. The team
therefore gets half of the cores. The others prepare batches, or work on other sources, and wait
for nobody.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from macs_core.errors import require
from macs_core.threads import core_limit, usable_cores


@contextmanager
def team_of(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def half_of_the_cores() -> int:
    return (usable_cores() + 1) // 2


@contextmanager
def training_threads(threads: int | None) -> Iterator[None]:
    """By default, PyTorch's own count, which follows OMP_NUM_THREADS."""
    require(threads is None or 1 <= threads <= 1024, "--threads must be from 1 to 1024.")
    usual = core_limit.get() or min(usable_cores(), torch.get_num_threads())
    token = core_limit.set(threads or usual)
    try:
        with team_of(half_of_the_cores()):
            yield
    finally:
        core_limit.reset(token)
