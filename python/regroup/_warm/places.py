"""Makes sure that each name means the same module in the template as it would in a rank."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder

from . import recorder
from .import_log import ImportLog, ImportRecord, within

_NEVER_HIDDEN = frozenset(["regroup", "sitecustomize", "__main__", *sys.builtin_module_names])


def script_folder() -> str:
    """What Python puts first on the path once `sitecustomize` is over."""
    script = os.path.realpath(sys.argv[0])
    return os.getcwd() if sys.argv[0] in ("-m", "-c") else script if os.path.isdir(script) else os.path.dirname(script)


class Places:
    def __init__(self, log: ImportLog) -> None:
        self._log = log
        self._own_folders = [each for each in (script_folder(), *sys.path) if not recorder.is_installed(each + os.sep)]
        #: The top-level names that ranks find elsewhere than the template would, and those that it has already loaded.
        self._elsewhere: set[str] = set()
        self._displaced: set[str] = set()

    def agree(self, record: ImportRecord) -> bool:
        """Whether the template would find the module that the rank did."""
        if record.place and record.name not in self._elsewhere:
            spec = recorder.resolve(record.name, None)
            # If the template finds none, the module is in a folder that a package puts on the path, as setuptools does.
            if spec is None or recorder.place_of(spec) != record.place:
                self._elsewhere.add(record.name)
        return not (within(record.name, self._elsewhere) or within(record.name, self._log.own))

    def compare(self, record: ImportRecord) -> None:
        """For a module that the template has loaded."""
        spec = getattr(sys.modules.get(record.name), "__spec__", None) if record.place else None
        if spec is not None and spec.name == record.name and recorder.place_of(spec) != record.place:
            self._displaced.add(record.name)

    def hidden(self, sought: set[str]) -> str | None:
        """A module of the user's that a new interpreter would find in place of one that the template has sought."""

        def taken(names: Iterable[str]) -> set[str]:
            return {name for name in names if name in sought or name in sys.modules}

        for name in taken(self._log.own) | self._displaced:
            return name
        for folder in self._own_folders:
            with suppress(OSError):
                for name in taken(entry.partition(".")[0] for entry in os.listdir(folder)):
                    spec = PathFinder.find_spec(name, [folder]) if name not in _NEVER_HIDDEN else None
                    if spec is not None and spec.origin is not None:
                        return name
        return None
