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

LOG_SECONDS = 10.0


class JsonLines(logging.Formatter):
    """One object a line, for a scheduler."""

    def __init__(self, progress_seconds: float = LOG_SECONDS) -> None:
        super().__init__()
        self.progress_seconds = progress_seconds

    def format(self, record: logging.LogRecord) -> str:
        facts = {"event": record.levelname.lower(), **getattr(record, "facts", {})}
        return json.dumps(facts | {"message": record.getMessage()})


@contextmanager
def progress(
    title: str, total: float, unit: str, done: float = 0, **about: str
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount finished. A terminal gets a bar, a log lines."""
    formatters = (handler.formatter for handler in log.handlers)
    as_json = next((each for each in formatters if isinstance(each, JsonLines)), None)
    pause = as_json.progress_seconds if as_json else LOG_SECONDS
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and not as_json:
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(f"{title} {total:,.0f} {unit}", total=total, completed=int(done))
            yield lambda amount: bar.advance(task, amount)
        return
    first, started = done, time.monotonic()
    shown = started

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        now, last = time.monotonic(), as_json and math.isclose(done, total)
        if (now - shown < pause and not last) or done <= first or now == started:
            return
        shown, rate = now, (done - first) / (now - started)
        left = round(max(total - done, 0) / rate)
        numbers = {"done": done, "total": total, "rate": rate, "left_s": left}
        facts = {"event": "progress", "task": title, **about, "unit": unit}
        log.info(
            f"{title}: {done / total:.0%} of {total:,.0f} {unit}, "
            f"{rate:,.1f} {unit}/s, {timedelta(seconds=left)} left",
            extra={"facts": facts | {name: round(n, 6) for name, n in numbers.items()}},
        )

    yield advance
