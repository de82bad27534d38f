"""One patch of a project: where its files are, and how far it has come."""

import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from macs_core.errors import TransientError, explained
from macs_core.runs.explicit import read_explicit, write_explicit
from macs_core.runs.folder import Run, rank_of
from macs_core.runs.record import Patch
from macs_core.runs.saved import saved_labels
from macs_core.staging import write_whole
from macs_core.types import Bytes
from macs_deploy.workspace.journal import Journal

Status = Literal["open", "started", "skipped", "accepted", "changed", "rejected"]
"""A changed patch was edited after it was accepted. The accepted label counts until it is again."""


@dataclass
class Card:
    key: str
    run: Run
    patch: Patch
    journal: Journal
    digest: str | None
    """Of its label's file, if it has one."""
    rejected: bool

    @classmethod
    def all_of(cls, run: Run, name: str) -> list["Card"]:
        files, rejected = saved_labels(run).files, run.rejected()
        return [
            cls(
                f"{name}-{patch.stem}",
                run,
                patch,
                Journal(run.crop("edits", patch).with_suffix(".jsonl")),
                _digest(files[patch.rank]) if patch.rank in files else None,
                patch in rejected,
            )
            for patch in run.queue
        ]

    @property
    def is_audit(self) -> bool:
        return self.run.record.settings.audit

    @property
    def status(self) -> Status:
        actions = [entry.action for entry in self.journal.entries]
        if self.rejected:
            return "rejected"
        if self.digest:
            last = next((action for action in reversed(actions) if action != "skip"), "accept")
            return "accepted" if last == "accept" else "changed"
        return "open" if not actions else "skipped" if actions[-1] == "skip" else "started"

    @property
    def label_digest(self) -> str | None:
        """Of the label that counts."""
        return None if self.rejected else self.digest

    @property
    def owner(self) -> str | None:
        return self.journal.entries[-1].name if self.journal.entries else None

    def waits_for(self, name: str) -> bool:
        """They have begun it, and have not left it on purpose."""
        unfinished = self.status in ("started", "changed") and self.owner == name
        return unfinished and self.journal.entries[-1].action != "skip"

    def is_free_for(self, name: str) -> bool:
        entries = self.journal.entries
        passed = self.status == "skipped" and all(
            e.action == "skip" and e.name != name for e in entries
        )
        return self.status == "open" or passed

    def accept(self, label: Bytes) -> None:
        """A label from another tool is moved aside, and never overwritten."""
        path = self.run.crop("labels", self.patch)
        with explained(f"Cannot write {path}", TransientError):
            path.parent.mkdir(exist_ok=True)
            for other in self._files_in("labels"):
                if other != path or read_explicit(other) is None:
                    names = (f"replaced-{n}-{other.name}" for n in itertools.count(1))
                    places = (self.run.folder("edits") / name for name in names)
                    other.rename(next(place for place in places if not place.exists()))
            write_explicit(path, label)
            for marker in self._files_in("rejected"):
                marker.replace(self.run.folder("patches") / marker.name)
        self.digest, self.rejected = _digest(path), False

    def reject(self) -> None:
        marker, image = (self.run.crop(kind, self.patch) for kind in ("rejected", "patches"))
        with explained(f"Cannot write {marker}", TransientError):
            marker.parent.mkdir(exist_ok=True)
            if not self.rejected:
                write_whole(marker, image.read_bytes())
        self.rejected = True

    def _files_in(self, kind: Literal["labels", "rejected"]) -> list[Path]:
        return [p for p in self.run.folder(kind).glob("*") if rank_of(p) == self.patch.rank]


def _digest(path: Path) -> str:
    with explained(f"Cannot read {path}"):
        return hashlib.sha256(path.read_bytes()).hexdigest()
