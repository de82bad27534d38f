"""Outputs that appear whole or not at all, can be continued, and never replace anything."""

import errno
import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from macs_core import __version__
from macs_core.errors import Busy, MacsError, TransientError, explained, require
from macs_core.volumes import Volume

KEY_LENGTH = 16
PROBE_SECONDS = 5.0
"""How long a shard waits for the lock of another job's stage: its fellows may be testing it too."""
WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def job_key(*settings: object) -> str:
    """A digest of everything that decides a result. Work is reused only under the same key."""
    text = json.dumps([__version__, settings], default=repr, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]


@dataclass(frozen=True)
class Stage:
    path: Path
    """Where to build the output."""
    checkpoint: Path
    """Where a job notes how far it has come. With this file, a stopped job's stage is kept."""

    def alone(self) -> FileLock:
        """Held, it makes the other jobs that share this stage wait."""
        return FileLock(self.path.with_name("turn"))


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes `path`'s place. No reader ever sees a part."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with explained(f"Cannot write {path}", TransientError):
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with whole_file(path) as draft:
        draft.write_bytes(data)


def is_free(out: Path) -> bool:
    return not out.exists() or (out.is_dir() and not any(out.iterdir()))


def require_free(out: Path) -> None:
    require(
        is_free(out),
        f"{out} already exists and is not the result of this same job. "
        "Nothing was changed. Choose another output name.",
    )


def require_outside(out: Path, inputs: Iterable[str]) -> None:
    for name in inputs:
        inside = out.resolve().is_relative_to(name)
        require(not inside, f"{out} is, or lies inside, the input. Write it elsewhere.")


@contextmanager
def staged(
    out: Path,
    key: str,
    inputs: Sequence[Volume] = (),
    *,
    replace: bool = False,
    part: tuple[int, int] = (1, 1),
) -> Iterator[Stage]:
    """Build `out` in a locked folder beside it, and move it into place on success.

    If one of `inputs` changes meanwhile, the work is discarded.
    With `part` as (I, N), N jobs share the folder, and the last one to finish moves it.
    """
    require(not re.match(r"\w\w+:/", out.as_posix()), f"{out} is an address; outputs go to disk.")
    out = out.resolve()
    (number, count), folder = part, out.with_name(f"{out.name}.partial-{key}")
    stage = Stage(folder / f"output{out.suffix}", folder / f"checkpoint-{number}")
    try:
        if not replace:
            require_free(out)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"lock-{number}", timeout=0):
            try:
                for other in _stages_of(out) - {folder}:
                    for lock in other.glob("lock-*"):
                        with FileLock(lock, timeout=0 if count == 1 else PROBE_SECONDS):
                            pass
                try:
                    yield stage
                except MacsError:  # A file that is replaced while it is read may look damaged.
                    _require_unchanged(inputs, stage)
                    raise
                _require_unchanged(inputs, stage)
                with stage.alone():
                    (folder / f"done-{number}").touch()
                    if len(list(folder.glob("done-*"))) < count:
                        return
                    if replace:
                        out.rename(folder / "replaced")
                    require_free(out)
                    _move_into_place(stage.path, out)
            except BaseException:
                if (folder / "replaced").exists():
                    (folder / "replaced").rename(out)
                if count == 1 and not stage.checkpoint.exists():
                    shutil.rmtree(folder, ignore_errors=True)
                raise
    except Timeout as error:
        raise Busy(f"Another job is writing {out}. Wait, or choose another name.") from error
    except OSError as error:
        file = Path(error.filename) if isinstance(error.filename, str) else None
        full = error.errno in WRITE_ERRORS or str(error).endswith(" written")  # NumPy's wording.
        if full or (file and (file == out or _is_on_path(file, folder))):
            raise TransientError(f"Cannot write {out}: {error.strerror or error}") from error
        raise TransientError(f"The job for {out} has stopped: {error}") from error
    for spent in _stages_of(out):
        shutil.rmtree(spent, ignore_errors=True)


def _require_unchanged(inputs: Sequence[Volume], stage: Stage) -> None:
    for item in inputs:
        if item.has_changed():
            stage.checkpoint.unlink(missing_ok=True)
            raise TransientError(
                f"{item.name} changed while the job was reading it, so the result would mix old "
                "and new. Nothing was written. Run the job again when the volume is complete."
            )


def _move_into_place(built: Path, out: Path) -> None:
    if not (built.is_dir() and out.is_dir() and (out.is_mount() or out.samefile("."))):
        built.rename(out)
        return
    # The empty folder itself has to stay. The record, which marks the output as whole, goes last.
    for child in sorted(
        built.iterdir(), key=lambda path: path.suffix == ".json" or path.name == ".zattrs"
    ):
        shutil.move(child, out)


def _is_on_path(file: Path, folder: Path) -> bool:
    return file.is_relative_to(folder) or folder.is_relative_to(file)


def _stages_of(out: Path) -> set[Path]:
    return set(out.parent.glob(f"{glob.escape(out.name)}.partial-" + "[0-9a-f]" * KEY_LENGTH))


def stem_for(volume_name: str) -> str:
    """To name an output after a volume, whose path may go on inside a file."""
    source = Path(volume_name)
    file = next((p for p in source.parents if p.is_file()), source)
    stem = file.name.split(".")[0].strip("<>") or "volume"
    return stem.encode(errors="replace").decode().replace("?", "_")  # The scores need UTF-8.
