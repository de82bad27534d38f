"""JSON records that state the version of their format."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from macs_core.errors import explained, require


class Versioned(BaseModel):
    format_version: int = 1


V = TypeVar("V", bound=Versioned)


def read_versioned(kind: type[V], path: Path) -> V:
    with explained(f"{path} is damaged"):
        fields = json.loads(path.read_bytes())
        require(
            fields["format_version"] <= kind.model_fields["format_version"].default,
            f"{path} was written by a newer macs-deploy. Upgrade to read it.",
        )
        return kind.model_validate(fields)


def write_record(path: Path, record: BaseModel) -> None:
    # Not pydantic's own writer, which refuses file names that are not valid UTF-8.
    path.write_text(json.dumps(record.model_dump(), indent=2) + "\n")
