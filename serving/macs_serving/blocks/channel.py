"""Messages between two processes that take turns, with large arrays in shared memory."""

import mmap
import os
import pickle
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

AREA_BYTES = 1 << 28
"""For each direction. Pages cost nothing until they are used."""


def open_ends() -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """File descriptors for each end's `Channel`. Not in /dev/shm, which Docker keeps tiny."""
    there, back = os.memfd_create("macs-deploy"), os.memfd_create("macs-deploy")
    for area in there, back:
        os.ftruncate(area, AREA_BYTES)
    ours, theirs = (os.dup(end.fileno()) for end in Pipe())
    return (ours, there, back), (theirs, os.dup(back), os.dup(there))


class Channel:
    """A message's arrays are good only until its receiver sends the next one."""

    def __init__(self, socket: int, outgoing: int, incoming: int) -> None:
        self._connection: Connection[Any, Any] = Connection(socket)
        self._outgoing, self._incoming = _mapped(outgoing), _mapped(incoming)

    def send(self, message: object) -> None:
        spans: list[slice] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            start = (spans[-1].stop + 63) // 64 * 64 if spans else 0
            if start + len(data) > len(self._outgoing):
                return True
            spans.append(slice(start, start + len(data)))
            self._outgoing[spans[-1]] = data
            return False

        self._connection.send((pickle.dumps(message, 5, buffer_callback=stays_inside), spans))

    def receive(self) -> Any:
        pickled, spans = self._connection.recv()
        return pickle.loads(pickled, buffers=[self._incoming[span] for span in spans])


def _mapped(descriptor: int) -> np.typing.NDArray[np.uint8]:
    with os.fdopen(descriptor, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
