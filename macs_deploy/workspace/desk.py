"""Hands out a project's patches to its annotators, and takes their actions."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cachetools import LRUCache

from macs_core.errors import require
from macs_deploy.workspace.cards import Card
from macs_deploy.workspace.drafts import Draft, Proposer
from macs_deploy.workspace.journal import Entry
from macs_deploy.workspace.project import Project
from macs_serving.segmentation.editing import NoEffect

AWAY_SECONDS = 180
"""A tab that has been silent for this long no longer holds its patch. A hidden one calls about
once a minute."""
OPEN_DRAFTS = 16
FIRST_AUDITS = 12
"""So many come at every third patch, since the intervals are wide until then. Later ones come at
every sixth."""
STALE = "This patch has changed in another window. Here it is now; please look again."


class Seat(NamedTuple):
    """One tab."""

    name: str
    key: str | None
    heard: float


class Desk:
    def __init__(self, project: Project) -> None:
        self.project, self.lock = project, threading.RLock()
        self.cards: dict[str, Card] = {}
        self._seats: dict[str, Seat] = {}
        self._drafts: LRUCache[str, Draft] = LRUCache(OPEN_DRAFTS)
        self.proposer = Proposer(project.model)
        self.refresh()

    def refresh(self) -> None:
        """Takes in new runs and a new model. Nobody waits while they are opened."""
        project, known = self.project, {card.run.path for card in self.all_cards()}
        new = [
            card
            for run in project.runs("round") + project.runs("audit")
            if run.path not in known
            for card in Card.all_of(run, "round-1" if run.path == project.path else run.path.name)
        ]
        model = project.model
        proposer = self.proposer if model.path == self.proposer.model.path else Proposer(model)
        with self.lock:
            self.cards |= {card.key: card for card in new}
            self.proposer = proposer

    def all_cards(self) -> list[Card]:
        with self.lock:
            return list(self.cards.values())

    def card(self, key: str) -> Card:
        require(key in self.cards, "This project has no such patch.")
        return self.cards[key]

    def sit(self, tab: str, name: str, key: str | None) -> None:
        with self.lock:
            now = time.monotonic()
            self._seats = {t: s for t, s in self._seats.items() if now - s.heard < AWAY_SECONDS}
            self._seats[tab] = Seat(name, key, now)

    def present(self) -> set[str]:
        with self.lock:
            return {seat.name for seat in self._seats.values()}

    def others_at(self, key: str, name: str) -> list[str]:
        with self.lock:
            return sorted({s.name for s in self._seats.values() if s.key == key} - {name})

    def next_for(self, tab: str, name: str) -> str | None:
        """Their own unfinished patch, or else a new one that nobody else has."""
        with self.lock:
            cards = self.all_cards()
            self.sit(tab, name, None)
            held = {seat.key for seat in self._seats.values() if seat.name == name}
            free = [c for c in cards if c.is_free_for(name) and not self.others_at(c.key, name)]
            due = self._audit_is_due(cards)
            free.sort(key=lambda c: (c.key not in held, c.is_audit != due))
            own = (card for card in cards if card.waits_for(name))
            chosen = next(own, free[0] if free else None)
            self.sit(tab, name, key := chosen.key if chosen else None)
            return key

    def _audit_is_due(self, cards: list[Card]) -> bool:
        """The first comes after four other patches, so that learning can begin."""
        seated = {seat.key for seat in self._seats.values()}
        taken = [card.is_audit for card in cards if card.label_digest or card.key in seated]
        audits, others = taken.count(True), taken.count(False)
        return others >= 4 + 2 * audits + 3 * max(0, audits - FIRST_AUDITS)

    @contextmanager
    def draft(self, key: str, renew: bool = False) -> Iterator[Draft]:
        """With `renew`, an untouched patch gets the newest model's segments."""
        with self.lock:
            draft = self._drafts.get(key)
            if draft is None or (renew and draft.is_outdated(self.proposer)):
                self._drafts[key] = draft = Draft(self.card(key), self.proposer)
            yield draft

    def act(self, key: str, entry: Entry, seen: int, start_key: str) -> str:
        """Returns what to tell the annotator, if the action was not taken.

        The tab had `seen` so many entries. Strokes from two tabs are both kept. But nobody can
        undo, accept or reject what they have not seen.
        """
        with self.draft(key) as draft:
            entries = draft.card.journal.entries
            if any(earlier.id == entry.id for earlier in entries):
                return ""
            unseen = start_key != draft.start_key or any(e.tab != entry.tab for e in entries[seen:])
            if unseen and entry.action not in ("stroke", "skip"):
                return STALE
            try:
                draft.act(entry)
            except NoEffect as error:
                return str(error)
            return ""
