"""Outputs that appear whole or not at all, can be continued, and never replace anything."""

import glob
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from macs_deploy import __version__
from macs_deploy.core.errors import MacsError, require

KEY_LENGTH = 16
PROBE_SECONDS = 5.0
"""Jobs that share an output may all test a stale lock at the same moment."""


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


def is_free(out: Path) -> bool:
    return not out.exists() or (out.is_dir() and not any(out.iterdir()))


def require_free(out: Path) -> None:
    require(
        is_free(out),
        f"{out} already exists and is not the result of this same job. "
        "Nothing was changed. Choose another output name.",
    )


@contextmanager
def staged(
    out: Path,
    key: str,
    *,
    inputs: Sequence[str] = (),
    replace: bool = False,
    part: tuple[int, int] = (1, 1),
) -> Iterator[Stage]:
    """Build `out` in a locked folder beside it, and move it into place on success.

    With `part` as (I, N), N jobs share the folder, and the last one to finish moves it.
    """
    require(not re.match(r"\w\w+:/", out.as_posix()), f"{out} is an address; outputs go to disk.")
    out = out.resolve()
    for name in inputs:
        require(
            not out.is_relative_to(name),
            f"{out} is, or lies inside, the input. Write it elsewhere.",
        )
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
                yield stage
                with stage.alone():
                    (folder / f"done-{number}").touch()
                    if len(list(folder.glob("done-*"))) < count:
                        return
                    if replace:
                        out.rename(folder / "replaced")
                    require_free(out)
                    stage.path.rename(out)
            except BaseException:
                if (folder / "replaced").exists():
                    (folder / "replaced").rename(out)
                if count == 1 and not stage.checkpoint.exists():
                    shutil.rmtree(folder, ignore_errors=True)
                raise
    except Timeout as error:
        raise MacsError(f"Another job is writing {out}. Wait, or choose another name.") from error
    except OSError as error:
        raise MacsError(f"Cannot write {out}: {error.strerror or error}") from error
    for spent in _stages_of(out):
        shutil.rmtree(spent, ignore_errors=True)


def _stages_of(out: Path) -> set[Path]:
    return set(out.parent.glob(f"{glob.escape(out.name)}.partial-" + "[0-9a-f]" * KEY_LENGTH))
