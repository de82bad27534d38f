"""Runs a job in a process of its own, so that the page stays quick, and follows its progress."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from macs_core.progress import log
from macs_deploy.workspace.project import Project

State = Literal["running", "done", "failed", "stopped"]


class Job:
    def __init__(
        self, project: Project, kind: str, on_result: Callable[[], None], **arguments: Any
    ) -> None:
        """`on_result` is called before the job counts as done."""
        self.kind, self.stage, self.error = kind, "", ""
        self.state: State = "running"
        self.result: dict[str, Any] = {}
        self._progress: dict[str, Any] = {}
        self._on_result = on_result
        # With -P, a file in the current folder cannot take the place of a module.
        command = [sys.executable, "-P", "-m", "macs_deploy.workspace.worker"]
        order = json.dumps([kind, str(project.path), arguments])
        # Nothing is ever sent to its input. That closes when we end, and then it ends too.
        self._process = subprocess.Popen(
            [*command, order],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def stop(self) -> None:
        if self.state == "running":
            self.state = "stopped"
        self._process.kill()
        self._process.wait()

    def facts(self) -> dict[str, Any]:
        facts = {"kind": self.kind, "state": self.state, "stage": self.stage, "error": self.error}
        return facts | {name: self._progress.get(name) for name in ("share", "left_s")}

    def _follow(self) -> None:
        last_words = ""
        with self._process as process:
            assert process.stdout
            for line in process.stdout:
                event = None
                with suppress(ValueError):
                    event = json.loads(line)
                if isinstance(event, dict) and "event" in event:
                    self._hear(event)
                else:
                    last_words = line.decode(errors="replace").strip() or last_words
        if self.state == "running":
            killed = "It was stopped from outside, perhaps because the memory ran out."
            self._fail(killed if process.returncode < 0 else last_words or "It ended early.")

    def _hear(self, event: dict[str, Any]) -> None:
        if event["event"] == "progress":
            self.stage = event["task"]
            self._progress = {"share": event["done"] / event["total"], "left_s": event["left_s"]}
        elif event["event"] == "failed":
            self._fail(event["message"])
        elif event["event"] == "finished":
            self.result = event["result"]
            try:
                self._on_result()
                self.state = "done"
            except Exception as error:  # Whatever it is, the page must show it.
                self._fail(str(error))

    def _fail(self, cause: str) -> None:
        log.warning("The job to %s has failed: %s", self.kind, cause)
        self.error, self.state = cause, "failed"
