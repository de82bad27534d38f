"""Progress and notices. They go through the `macs_deploy` logger, which the CLI sends to stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger("macs_deploy")


@contextmanager
def progress(
    title: str, total: float, unit: str, done: float = 0
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount finished; report the rate and the time left."""
    live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    interval = 0.2 if live else 10.0
    first, started = done, time.monotonic()
    shown = started

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        now = time.monotonic()
        if now - shown < interval or done <= first:
            return
        shown, rate = now, (done - first) / (now - started)
        left = timedelta(seconds=round(max(total - done, 0) / rate))
        line = (
            f"{title}: {done / total:.0%} of {total:,.0f} {unit}, {rate:,.1f} {unit}/s, {left} left"
        )
        if live:
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        else:
            log.info(line)

    try:
        yield advance
    finally:
        if live:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
