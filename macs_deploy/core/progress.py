"""Progress and notices. They go through the `macs_deploy` logger, which the CLI sends to stderr."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger("macs_deploy")


class JsonLines(logging.Formatter):
    """One object a line, for a scheduler."""

    def format(self, record: logging.LogRecord) -> str:
        facts = {"event": record.levelname.lower(), **getattr(record, "facts", {})}
        return json.dumps(facts | {"message": record.getMessage()})


@contextmanager
def progress(
    title: str, total: float, unit: str, done: float = 0, **about: str
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount finished; report the rate and the time left."""
    as_json = any(isinstance(handler.formatter, JsonLines) for handler in log.handlers)
    live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and not as_json
    interval = 0.2 if live else 10.0
    first, started = done, time.monotonic()
    shown = started

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        now = time.monotonic()
        last = as_json and math.isclose(done, total)
        if (now - shown < interval and not last) or done <= first or now == started:
            return
        shown, rate = now, (done - first) / (now - started)
        left = timedelta(seconds=round(max(total - done, 0) / rate))
        line = (
            f"{title}: {done / total:.0%} of {total:,.0f} {unit}, {rate:,.1f} {unit}/s, {left} left"
        )
        if live:
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        else:
            facts = {"event": "progress", "task": title, **about, "unit": unit}
            numbers = {"done": done, "total": total, "rate": rate, "left_s": left.total_seconds()}
            log.info(line, extra={"facts": facts | {k: round(v, 6) for k, v in numbers.items()}})

    try:
        yield advance
    finally:
        if live:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
