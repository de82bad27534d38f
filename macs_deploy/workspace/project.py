"""A project: ordinary runs and models in one folder, which can be moved as a whole."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from macs_core.errors import require
from macs_core.models.folder import Model, is_model, open_model, open_reference
from macs_core.records import Versioned, read_versioned, write_record
from macs_core.runs.folder import Run, is_run, open_queue
from macs_core.runs.whereabouts import find_model, find_volume
from macs_core.staging import whole_file
from macs_core.volumes import Volume

RECORD = "project.json"
Series = Literal["round", "audit", "model"]
Output = Literal["membranes", "neurons"]


class ProjectRecord(Versioned):
    volume: str | None = None
    """Where the user has last said that it is. Without this, the first run is asked."""
    model: str | None = None
    """The one to begin with, if that is not the one which scored the first run."""
    options: dict[str, Any] = {}
    """Those that the first run was scored with."""


@dataclass(frozen=True)
class Project:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).is_file()

    @property
    def record(self) -> ProjectRecord:
        return read_versioned(ProjectRecord, self.path / RECORD)

    def save(self, record: ProjectRecord) -> None:
        with whole_file(self.path / RECORD) as draft:
            self.path.mkdir(parents=True, exist_ok=True)
            write_record(draft, record)

    def folders(self, series: Series) -> list[Path]:
        """The finished ones, oldest first. A run that is annotated in place is its own round 1."""
        finished = is_model if series == "model" else is_run
        found = [path for _, path in sorted(self._numbered(series).items()) if finished(path)]
        return [self.path, *found] if series == "round" and is_run(self.path) else found

    def next_folder(self, series: Series) -> Path:
        first = 2 if series == "round" and is_run(self.path) else 1
        return self.path / f"{series}-{max([first - 1, *self._numbered(series)]) + 1}"

    def _numbered(self, series: Series) -> dict[int, Path]:
        names = (re.fullmatch(rf"{series}-([0-9]+)", path.name) for path in self.path.iterdir())
        return {int(name[1]): self.path / name[0] for name in names if name}

    def runs(self, series: Series) -> list[Run]:
        return list(map(open_queue, self.folders(series)))

    @property
    def first_run(self) -> Run:
        return open_queue(self.folders("round")[0])

    @property
    def first_model(self) -> Model:
        if is_model(copy := self.path / "model-0"):
            return open_model(copy)
        return open_reference(given) if (given := self.record.model) else find_model(self.first_run)

    @property
    def model(self) -> Model:
        """The newest."""
        return open_model(found[-1]) if (found := self.folders("model")) else self.first_model

    def volumes(self) -> list[Volume]:
        run, said = self.first_run, self.record.volume
        given = said if said and ("://" in said or Path(said).exists()) else None
        return [find_volume(run, record, given) for record in run.record.volumes]

    def output(self, kind: Output, model_name: str) -> Path:
        return self.path / "outputs" / f"{kind}-{model_name}.zarr"

    def kept(self, name: str) -> Path:
        """A file for the overview. All of these can be made again."""
        return self.path / ".overview" / name

    def adopt(self, source: Path, name: str) -> Path:
        """Copies a run or a model in, whole or not at all."""
        require(not self.path.is_relative_to(source), f"{self.path} lies inside {source}.")
        if not (self.path / name).exists():
            shutil.rmtree(draft := self.path / f".{name}", ignore_errors=True)
            shutil.copytree(source, draft).rename(self.path / name)
        return self.path / name
