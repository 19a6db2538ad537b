"""Notices packages that have been installed, replaced or edited since the template imported them."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec

from . import recorder
from .folders import Folders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message


def _stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except NotADirectoryError:
        # It is in an egg, or another archive.
        return _stamp(os.path.dirname(path))
    except OSError:
        return []
    # A copy can keep all but the time of the change, which a new hard link from another environment moves too.
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns if status.st_nlink == 1 else 0]


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


class Installs:
    def __init__(self) -> None:
        #: The file of each module and library, as it was at its import, and those that make up the path.
        self._files: dict[str, list[int]] = {}
        #: Those of them that any installer replaces.
        self._entries: set[str] = set()
        #: The folders in which a new file could be found in place of a module, or of none: their stamps and contents.
        self._folders: dict[str, tuple[list[int], list[str]]] = {}
        self._sought: set[str] = set()
        self.folders = Folders()
        #: How many of the files are in watched folders, and the first that was found changed.
        self._watched, self._changed = 0, ""
        # Python leaves it off the path until it exists.
        self._user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []

    def note(self, name: str, path: Sequence[str] | None, spec: ModuleSpec | None) -> None:
        """Call it with the result of each search for a module."""
        parent, _, own = name.rpartition(".")
        is_entry = path is None or vars(sys.modules.get(parent, sys)).get("__file__") is None
        if is_entry or spec is None:
            self._sought.add(own)
            for folder in [*sys.path, *self._user] if path is None else path:
                if folder not in self._folders and recorder.is_installed(f"{folder}{os.sep}"):
                    self._folders[folder] = (_stamp(folder), listing := _listing(folder))
                    for entry in listing:
                        if entry.endswith(".pth") or entry.startswith("__editable__"):
                            self.note_file(os.path.join(folder, entry))
        if spec is not None and spec.origin and recorder.is_package(spec.origin):
            self.note_file(spec.origin, is_entry)

    def note_file(self, path: str, is_entry: bool = True) -> None:
        self._files.setdefault(path, _stamp(path))
        if is_entry:
            self._entries.add(path)

    def changed(self, every_file: bool) -> str | None:
        """A file by which a new interpreter would import something else."""
        if entry := self._changed_entry(self._folders):
            return entry
        if every_file and not (self.folders.are_quiet() and self._watched == len(self._files)):
            self._look_at(self._files)
        self._look_at(self._entries)
        return self._changed or None

    def _changed_entry(self, folders: dict[str, tuple[list[int], list[str]]]) -> str:
        for folder, (stamp, listing) in folders.items():
            if _stamp(folder) != stamp:
                for entry in sorted(set(_listing(folder)).symmetric_difference(listing)):
                    # Packages ask for the versions of others, which are in folders such as `name-1.0.dist-info`.
                    if entry.endswith(".pth") or entry.replace("-", ".").partition(".")[0] in self._sought:
                        return os.path.join(folder, entry)
        return ""

    def watch(self) -> None:
        """Call it at a quiet time."""
        if self._watched < len(self._files):
            self._watched = len(self._files)
            self.folders.watch(map(os.path.dirname, self._files))
            self._look_at(self._files)

    def _look_at(self, paths: Iterable[str]) -> None:
        self._changed = self._changed or next((path for path in paths if _stamp(path) != self._files[path]), "")

    def hand_over(self) -> Message:
        """What a spare has noted, for its template to `take_over`."""
        return {"files": self._files, "entries": [*self._entries], "folders": self._folders, "sought": [*self._sought]}

    def take_over(self, noted: Message) -> None:
        self._entries.update(noted["entries"])
        self._sought.update(noted["sought"])
        # Only the first report of a path is kept, and another spare may have seen an older version.
        differing = (path for path, stamp in noted["files"].items() if self._files.get(path, stamp) != stamp)
        self._changed = self._changed or next(differing, "") or self._changed_entry(noted["folders"])
        self._files = {**noted["files"], **self._files}
        self._folders = {**noted["folders"], **self._folders}
        self.watch()
