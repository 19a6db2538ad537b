"""
Notes what a rank imports, for the template to import too.

Each import is appended to a file as it happens, so a rank that is killed loses none. import_log.py has the format.
"""

from __future__ import annotations

import os
import sys

from .. import _probe, _wire
from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType

_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_package(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_generated(name: str) -> bool:
    """Older releases of torch write this module to a temporary folder, and import it from there."""
    return name == "_remote_module_non_scriptable"


def is_installed(path: str) -> bool:
    return is_package(path) or path.startswith(_STANDARD) or path in ("built-in", "frozen")


def place_of(spec: ModuleSpec) -> str:
    """A namespace package has no file. It counts as the user's if any of its folders is."""
    # Some editable installs are a link to the user's folder.
    if spec.origin and spec.submodule_search_locations and os.path.islink(os.path.dirname(spec.origin)):
        return os.path.realpath(spec.origin)
    return spec.origin or min(spec.submodule_search_locations or [""], key=is_installed)


def resolve(name: str, asker: object, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """What the finders after `asker` make of a name."""
    finders: list[object] = list(sys.meta_path)
    for finder in finders[finders.index(asker) + 1 if asker in finders else 0 :]:
        find_spec = getattr(finder, "find_spec", None)
        # Only the import system knows whether it still asks a finder of the old kind.
        if find_spec is None:
            return None
        spec: ModuleSpec | None = find_spec(name, path, None)
        if spec is not None:
            return spec
    return None


def is_import(asking: FrameType) -> bool:
    """Whether the frame that asks a finder goes on to load the module. `importlib.util.find_spec` does not."""
    return asking.f_back is not None and asking.f_back.f_code.co_name == "_find_and_load_unlocked"


def append(path: str, *fields: object) -> None:
    # The file is not kept open, since a script may close or count its descriptors.
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, os.fsencode("\t".join(map(str, fields)) + "\n"))
        finally:
            os.close(descriptor)
    except OSError:
        pass


class Recorder:
    def __init__(self, path: str, slot: int) -> None:
        self._path = path
        self._slot = slot
        self._attempt = os.environ.get("REGROUP_ATTEMPT", "0")
        self._link = _probe.link()
        self._own = {"regroup", "sitecustomize", "usercustomize"}
        self._changes, self._encoded = variables.changes, "{}"

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in self._own or is_generated(name) or not is_import(sys._getframe(1)):
            return None
        if path is not None:
            self._note_import(name, "")
            return None
        spec = resolve(name, self)
        if spec is not None and is_installed(place := place_of(spec)):
            self._note_import(name, place)
        elif spec is not None:
            self._own.add(name)
            append(self._path, "own", name)
        return spec

    def note_stale(self, variable: str) -> None:
        append(self._path, "stale", variable, self._attempt)

    def leave_to_ranks(self, module: str) -> None:
        append(self._path, "rank", module)

    def _note_import(self, name: str, place: str) -> None:
        if self._changes is not variables.changes:
            self._changes = variables.changes
            self._encoded = _wire.encode(dict(self._changes)).decode().rstrip()
        when = "late" if self._link is not None and self._link.is_ready else "early"
        append(self._path, when, name, place, self._attempt, self._slot, self._encoded)


def start_recording(path: str, slot: int) -> Recorder:
    # The file's existence tells the supervisor that this interpreter runs our `sitecustomize`.
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    variables.follow()
    recorder = Recorder(path, slot)
    sys.meta_path.insert(0, recorder)
    return recorder
