"""The files of a store, on disk, in a zip or on a server, through tensorstore."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

from macs_core.errors import require
from macs_core.volumes.volume import CACHE_BYTES

Json = dict[str, Any]

# By default tensorstore retries an unreachable server for a quarter of an hour.
_RETRIES = {"max_retries": 5, "initial_delay": "0.1s", "max_delay": "2s"}
CONTEXT = ts.Context(
    {f"{name}_request_retries": _RETRIES for name in ("http", "s3", "gcs")}
    | {"cache_pool": {"total_bytes_limit": CACHE_BYTES}}
)


def is_remote(address: str) -> bool:
    return "://" in address


def on_disk(path: str | Path) -> Json:
    """tensorstore's description of a folder or file."""
    name = os.fspath(path)
    require(
        name == name.encode(errors="replace").decode(),
        f"The path {name} is not valid UTF-8, which a Zarr or N5 folder needs. Rename that folder.",
    )
    return {"driver": "file", "path": name}


def zip_around(address: str) -> Path | None:
    path = Path(address)
    return next(
        (p for p in (path, *path.parents) if p.suffix.lower() == ".zip" and p.is_file()), None
    )


def kvstore_spec(address: str) -> str | Json:
    if is_remote(address):
        return f"{address}/"
    if archive := zip_around(address):
        inside = "".join(f"{part}/" for part in Path(address).relative_to(archive).parts)
        return {"driver": "zip", "base": on_disk(archive), "path": inside}
    return on_disk(f"{address}/")


def is_forbidden(error: Exception) -> bool:
    return str(error).startswith("PERMISSION_DENIED")


class Files:
    """A bucket that may not be listed answers "forbidden" for a file that it does not have."""

    def __init__(self, address: str) -> None:
        self.address, self.forbidden = address, False
        self._store = ts.KvStore.open(kvstore_spec(address), context=CONTEXT).result()

    def read(self, name: str, part: slice | None = None) -> bytes | None:
        # tensorstore takes a range of bytes, but not one that counts from the end.
        asked = part if part and (part.start or 0) >= 0 and part.stop else None
        try:
            result = self._store.read(name, byte_range=asked).result()
        except ValueError as error:
            if not (is_remote(self.address) and is_forbidden(error)):
                raise
            self.forbidden = True
            return None
        if result.state != "value":
            return None
        return result.value[part] if part and not asked else result.value

    def read_json(self, name: str) -> Json:
        data = self.read(name)
        return {} if data is None else dict(json.loads(data))

    def folders(self) -> list[str]:
        """Directly inside, of a store that is not remote."""
        if zip_around(self.address):
            names = (key.decode().partition("/") for key in self._store.list().result())
            return sorted({first for first, slash, _ in names if slash})
        return sorted(child.name for child in Path(self.address).iterdir() if child.is_dir())


def files_below(folder: str) -> Iterator[os.DirEntry[str]]:
    """Also through links to other folders, but not round in a circle."""
    waiting, linked = [folder], {os.path.realpath(folder)}
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield entry
                elif not entry.is_symlink():
                    waiting.append(entry.path)
                elif (target := os.path.realpath(entry)) not in linked:
                    linked.add(target)
                    waiting.append(entry.path)
