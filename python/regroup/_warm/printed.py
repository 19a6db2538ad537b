"""Keeps what imports print, for each rank to print again."""

from __future__ import annotations

import os
from contextlib import suppress


class Printed:
    def __init__(self, stem: str) -> None:
        self._stem = stem
        self._kept = {1: b"", 2: b""}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Points the standard streams at new files. A fork would otherwise share those of its parent."""
        path = f"{self._stem}.{os.getpid()}"
        for descriptor in self._kept:
            opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            os.unlink(path)
            os.dup2(opened, descriptor)
            os.close(opened)

    def keep(self) -> None:
        """Call it after each import."""
        for descriptor in self._kept:
            with suppress(OSError):
                if size := os.fstat(descriptor).st_size:
                    self._kept[descriptor] += os.pread(descriptor, size, 0)
                    os.ftruncate(descriptor, 0)

    def replay(self) -> None:
        for descriptor, text in self._kept.items():
            if text:
                with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
                    stream.write(text)
