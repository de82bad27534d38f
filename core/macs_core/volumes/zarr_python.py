"""Zarr arrays whose codecs or filters only zarr-python has. It is slower than tensorstore."""

import asyncio
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from macs_core.errors import require
from macs_core.volumes.kvstore import Files


def open_zarr(files: Files, version: Literal[2, 3]) -> Any:
    metadata = files.read_json("zarr.json" if version == 3 else ".zarray")
    codecs = str([metadata.get(name) for name in ("codecs", "filters", "compressor")])
    require("pickle" not in codecs, f"{files.address} is pickled, and reading it would run code.")
    with warnings.catch_warnings(action="ignore"):  # About codecs that other readers lack.
        return zarr.open_array(_Store(files), mode="r", zarr_format=version)


class _Store(Store):
    """Our own access to the files, so that zips and servers need no further library."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, files: Files) -> None:
        super().__init__(read_only=True)
        self._files = files

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        part = slice(None)
        if isinstance(byte_range, RangeByteRequest):
            part = slice(byte_range.start, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            part = slice(byte_range.offset, None)
        elif byte_range:
            part = slice(-byte_range.suffix, None)
        data = await asyncio.to_thread(self._files.read, key, part)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._files.read(key) is not None

    def _unsupported(self, *arguments: object) -> NoReturn:
        raise NotImplementedError("A volume is only read, and never listed.")

    set = delete = list = list_prefix = list_dir = _unsupported  # type: ignore[assignment]
