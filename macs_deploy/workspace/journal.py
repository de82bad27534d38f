"""All that has been done to one patch: a file that only grows, with one line for each action."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StringConstraints, model_validator

from macs_core.errors import TransientError, explained, require
from macs_serving.segmentation.editing import Stroke

MAX_ENTRIES = 5000

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=40)]
Tag = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]
Action = Literal["stroke", "undo", "redo", "accept", "skip", "reject"]


class Entry(BaseModel):
    id: Tag
    """The page makes this up. An entry that is sent twice counts once."""
    tab: Tag
    name: Name
    action: Action
    stroke: Stroke | None = None
    seconds: float = Field(default=0, ge=0, le=600)
    """How long the annotator had been at work since their last action."""

    @model_validator(mode="after")
    def _has_its_stroke(self) -> "Entry":
        if (self.action == "stroke") != (self.stroke is not None):
            raise ValueError("a stroke goes with the action 'stroke', and with no other")
        return self


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        with explained(f"{path} is damaged. To begin its patch again, move it away"):
            text = path.read_bytes() if path.exists() else b""
            # A line without its end was being written at a crash. The page sends it again.
            self._size = text.rfind(b"\n") + 1
            self.entries = list(map(Entry.model_validate_json, text[: self._size].splitlines()))

    def add(self, entry: Entry) -> None:
        """When this returns, the entry is on the disk."""
        require(len(self.entries) < MAX_ENTRIES, f"A patch takes at most {MAX_ENTRIES:,} edits.")
        line = entry.model_dump_json(exclude_none=True).encode() + b"\n"
        with explained(f"Cannot write {self._path}", TransientError), self._path.open("ab") as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(line)
        self.entries.append(entry)

    def strokes(self) -> tuple[list[Entry], list[Entry]]:
        """Those in force, and those that can be redone."""
        done, undone = list[Entry](), list[Entry]()
        for entry in self.entries:
            if entry.action == "stroke":
                done, undone = [*done, entry], []
            elif entry.action == "undo" and done:
                undone.append(done.pop())
            elif entry.action == "redo" and undone:
                done.append(undone.pop())
        return done, undone
