"""Decides when to learn, to rank and to measure, and starts those jobs."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from macs_core.defaults import K
from macs_core.errors import require
from macs_core.progress import log
from macs_core.runs.corrections import learnt_origins
from macs_core.staging import job_key
from macs_deploy.workspace.cards import Card
from macs_deploy.workspace.desk import Desk
from macs_deploy.workspace.jobs import Job

LEARN_AFTER = 4
"""So many new or changed labels start a round."""
AUDIT_K = 6
"""Audits come a few at a time, since each of their patches keeps its tissue from being learnt."""
LEAST_OPEN = 3
NEEDS_TRAIN = (
    "Your labels are saved, but learning needs the train extra. "
    "In a clone of macs-deploy, run: pip install '.[train]'"
)


class Coach:
    def __init__(self, desk: Desk, viewer_at: tuple[str, int]) -> None:
        self._desk, self._project, self._viewer_at = desk, desk.project, viewer_at
        self._jobs: dict[str, Job] = {}
        self._tried: dict[str, str] = {}
        """What each job was last started for. One that fails is not repeated for the same."""
        self._lock, self._wake, self._closed = threading.RLock(), threading.Event(), False
        self._asked_to_learn = self._overview_is_open = False
        self._exhausted: set[str] = set()
        self._has_train = all(map(find_spec, ("torch", "nncf", "onnx")))
        self._learnt = self._learnt_by_the_model()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for job in self._jobs.values():
                job.stop()
        self._wake.set()

    def wake(self, overview: bool = False) -> None:
        self._overview_is_open |= overview
        self._wake.set()

    def ask(self, kind: str, section: int | None = None) -> None:
        """For what a button starts."""
        with self._lock:
            if kind == "learn":
                require(not self.cannot_learn, self.cannot_learn)
                require(self.unlearnt(), "There is nothing new to learn. Accept a patch first.")
                self._asked_to_learn = True
                self._decide()
            elif kind in ("rank", "measure"):
                self._tried = {k: v for k, v in self._tried.items() if k not in (kind, "audit")}
                self._decide()
            elif kind == "compare":
                self._start(kind, section=section, key=self._desk.proposer.model.hash)
            elif kind == "view":
                host, port = self._viewer_at
                self._start(kind, host=host, port=port)
            elif not self._is_running(kind):
                self._start(kind)

    def stop(self, kind: str) -> None:
        with self._lock:
            if kind in self._jobs:
                self._jobs[kind].stop()

    @property
    def cannot_learn(self) -> str:
        """Why not, if so."""
        if not self._has_train:
            return NEEDS_TRAIN
        if self._desk.proposer.model.manifest.members:
            return "An ensemble or an imported graph cannot learn. Distil a student from it first."
        return ""

    def unlearnt(self) -> dict[str, str | None]:
        """The labels that are new, changed or withdrawn since the model was trained."""
        cards = (card for card in self._desk.all_cards() if not card.is_audit)
        changed = {c.key: c.label_digest for c in cards if c.label_digest != self._learnt_digest(c)}
        return (
            changed
            if any(c.label_digest and not c.is_audit for c in self._desk.all_cards())
            else {}
        )

    def facts(self) -> dict[str, Any]:
        jobs = {kind: job.facts() | job.result for kind, job in self._jobs.copy().items()}
        return {"jobs": jobs, "exhausted": "rank" in self._exhausted, "learn_after": LEARN_AFTER}

    def kept(self, name: str) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._project.kept(name).read_bytes()))
        return None

    def _watch(self) -> None:
        while not self._closed:
            try:
                with self._lock:
                    self._decide()
            except OSError as error:
                log.warning("Cannot start a job: %s", error)
            self._wake.wait(1)
            self._wake.clear()

    def _decide(self) -> None:
        if self._closed or not self._desk.present():
            return
        cards, model = self._desk.all_cards(), self._desk.proposer.model.hash
        if not (self._is_running("learn") or self.cannot_learn):
            new, asked, self._asked_to_learn = self.unlearnt(), self._asked_to_learn, False
            if new and (asked or len(new) >= LEARN_AFTER) and (self._is_new("learn", new) or asked):
                self.stop("measure")
                self._tried.pop("measure", None)
                self._start("learn")
        if not self._is_running("rank"):
            self._top_up(cards, model)
        if self._is_running("learn"):
            return
        audited = [card.label_digest for card in cards if card.is_audit and card.label_digest]
        key = job_key(model, audited)
        if audited and self._is_wanted("measure", "quality.json", key):
            self._start("measure", key=key)
        if self._overview_is_open and self._is_wanted("compare", "comparison.json", model):
            self._start(
                "compare", section=(self.kept("comparison.json") or {}).get("section"), key=model
            )
        self._overview_is_open = False

    def _top_up(self, cards: list[Card], model: str) -> None:
        """Each new model ranks again. The patches still open come first, with its proposals."""
        people, begun = len(self._desk.present()), any(card.label_digest for card in cards)
        fresh, audits = (
            sum(card.status == "open" and card.is_audit == audit for card in cards)
            for audit in (False, True)
        )
        rounds = [card.run.record for card in cards if not card.is_audit]
        outdated = bool(rounds) and rounds[-1].model.hash != model and fresh < K * people
        if (outdated or fresh < LEAST_OPEN * people) and self._is_new("rank", model, len(rounds)):
            self._rank("rank", max(LEARN_AFTER, K * people - fresh))
        elif audits < people and begun and self._is_new("audit", len(cards) - len(rounds)):
            self._rank("audit", AUDIT_K)

    def _rank(self, purpose: str, k: int) -> None:
        def note() -> None:
            if self._jobs["rank"].result.pop("exhausted", False):
                self._exhausted.add(purpose)

        if purpose not in self._exhausted:
            self._start("rank", note, k=k, audit=purpose == "audit")

    def _is_wanted(self, kind: str, file: str, key: str) -> bool:
        if self._is_running(kind) or (self.kept(file) or {}).get("key") == key:
            return False
        return self._is_new(kind, key)

    def _is_new(self, kind: str, *reason: object) -> bool:
        before, self._tried[kind] = self._tried.get(kind), job_key(reason)
        return before != self._tried[kind]

    def _is_running(self, kind: str) -> bool:
        return kind in self._jobs and self._jobs[kind].state == "running"

    def _start(self, kind: str, then: Callable[[], None] = lambda: None, **arguments: Any) -> None:
        def take_in() -> None:
            if kind in ("learn", "rank"):
                self._desk.refresh()
                self._learnt = self._learnt_by_the_model()
            then()
            self._wake.set()

        self.stop(kind)
        self._jobs[kind] = Job(self._project, kind, take_in, **arguments)

    def _learnt_by_the_model(self) -> dict[tuple[str, int], str]:
        return {origin.key: origin.digest for origin in learnt_origins(self._desk.proposer.model)}

    def _learnt_digest(self, card: Card) -> str | None:
        return self._learnt.get((card.run.record.job, card.patch.rank)) or None
