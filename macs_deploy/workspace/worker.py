"""The process of one job: `python -m macs_deploy.workspace.worker ORDER`. It prints JSON lines."""

import json
import logging
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from macs_core.errors import MacsError
from macs_core.progress import JsonLines, log

NICENESS = 15
PROGRESS_SECONDS = 0.5


def main() -> None:
    if hasattr(os, "nice"):  # Before any thread starts, since each has its own.
        os.nice(NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends this.
    watcher = threading.Thread(target=_end_with_the_server, daemon=True)
    watcher.start()
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(JsonLines(PROGRESS_SECONDS))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    from macs_deploy.workspace.chores import CHORES
    from macs_deploy.workspace.project import Project

    kind, path, arguments = json.loads(sys.argv[1])
    try:
        result = CHORES[kind](Project(Path(path)), **arguments)
    except Exception as error:
        expected = isinstance(error, MacsError | OSError)
        cause = str(error) if expected else traceback.format_exception_only(error)[-1].strip()
        log.error("%s", cause, extra={"facts": {"event": "failed"}})
    else:
        log.info("Finished.", extra={"facts": {"event": "finished", "result": result}})
        if kind == "view":
            watcher.join()
    os._exit(0)


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
