"""Has the kernel tell of changes in folders, which saves a restart the 30 ms of a look at every module's file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from .procfs import libc

#: inotify's events for a file that is written, changed, moved, made or removed, and for the folder itself.
_EVENTS = 0x2 | 0x4 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x800
#: ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs. The kernel hears nothing of what another machine does to a shared disk.
_LOCAL = frozenset([0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630])


def _is_local(folder: bytes) -> bool:
    import ctypes

    # struct statfs begins with the type of the file system.
    answer = (ctypes.c_ulong * 32)()
    return libc.statfs(folder, answer) == 0 and answer[0] in _LOCAL


class Folders:
    def __init__(self) -> None:
        self._watched: set[str] = set()
        self._descriptor: int | None = None
        self._hears_all = libc is not None and hasattr(libc, "inotify_init1")

    def watch(self, folders: Iterable[str]) -> None:
        if self._hears_all and self._descriptor is None:
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        for path in map(os.fsencode, set(folders) - self._watched):
            self._watched.add(os.fsdecode(path))
            self._hears_all = (
                self._hears_all and _is_local(path) and libc.inotify_add_watch(self._descriptor, path, _EVENTS) >= 0
            )

    def are_quiet(self) -> bool:
        """Whether it is certain that nothing has happened in them since the last call."""
        quiet = self._hears_all
        with suppress(OSError):
            while self._descriptor is not None and os.read(self._descriptor, 1 << 16):
                quiet = False
        return quiet

    def close(self) -> None:
        if self._descriptor is not None and self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._hears_all = None, False
