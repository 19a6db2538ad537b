"""Files in memory, and the copy of a part's segments into a file."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Iterator
from typing import Any

from . import tensors
from .image import Segment

_MFD_CLOEXEC = 1
#: Linux takes no more buffers in one call.
_MAX_VECTORS = 1024

#: A segment, and where it goes in its file.
Placed = tuple[int, Segment]


class Buffer:
    """A memfd: it has no name, needs no room in /dev/shm, and is freed when its last holder is gone."""

    def __init__(self, spare: str | None = None) -> None:
        if spare is not None:
            self.fd = os.open(spare, os.O_RDWR)
            return
        # conda's Pythons lack `os.memfd_create`.
        self.fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"regroup-snapshot", _MFD_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")

    def descriptor(self) -> dict[str, object]:
        return {"pid": os.getpid(), "fd": self.fd, "inode": str(os.fstat(self.fd).st_ino)}

    def close(self) -> None:
        os.close(self.fd)


def place(segments: Iterable[Segment]) -> Iterator[Placed]:
    offset = 0
    for segment in segments:
        yield offset, segment
        offset += segment.size


def on_device(segment: Segment) -> Any:
    """Its bytes, as a tensor."""
    return tensors.bytes_of(segment.tensor)[segment.start : segment.start + segment.size]


def _write_all(fd: int, views: list[memoryview], offset: int) -> None:
    while views:
        count = os.pwritev(fd, views, offset)
        offset += count
        while views and count >= views[0].nbytes:
            count -= views.pop(0).nbytes
        if count:
            views[0] = views[0][count:]


def write(fd: int, placed: Iterable[Placed]) -> None:
    """Unlike a copy into a mapping, it fails with an error when memory is short, and faults in no pages one by one."""
    views: list[memoryview] = []
    start = end = 0
    for offset, segment in placed:
        if offset != end or len(views) == _MAX_VECTORS or segment.memory is None:
            _write_all(fd, views, start)
            start = offset
        end = offset + segment.size
        if segment.memory is None:
            host = on_device(segment).cpu()
            _write_all(fd, [tensors.memory_of(host)], offset)
            start = end
        else:
            views.append(segment.memory)
    _write_all(fd, views, start)
