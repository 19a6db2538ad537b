"""
Notes what a rank imports, for the template to import too.

Each lesson is appended to a file as it happens, so a rank that is killed loses none. A lesson is a line of four fields
with tabs between them: its kind, the module, where a top-level module was found, and the variables that the script had
set by then. The kinds are:

    installed   a module of an installed package or of the standard library
    own         a top-level module of the user's
    configured  an installed package that may have read those variables in native code, where the template cannot see
    first       the same, and no package was imported before it
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType

_STANDARD = os.path.dirname(os.__file__) + os.sep
#: Scripts often set these first, but they are for `init_process_group`.
_ADDRESSES = frozenset(["MASTER_ADDR", "MASTER_PORT"])
#: They are known to read variables in native code, so they count even when another package imports them.
_NATIVE = frozenset(["torch", "numpy"])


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


def resolve(name: str, asker: object) -> ModuleSpec | None:
    """What the finders after `asker` make of a top-level name."""
    finders: list[object] = list(sys.meta_path)
    for finder in finders[finders.index(asker) + 1 if asker in finders else 0 :]:
        find_spec = getattr(finder, "find_spec", None)
        # Only the import system knows whether it still asks a finder of the old kind.
        if find_spec is None:
            return None
        spec: ModuleSpec | None = find_spec(name, None, None)
        if spec is not None:
            return spec
    return None


def is_import(asking: FrameType) -> bool:
    """Whether the frame that asks a finder goes on to load the module. `importlib.util.find_spec` does not."""
    return asking.f_back is not None and asking.f_back.f_code.co_name == "_find_and_load_unlocked"


def _in_package(frame: FrameType) -> bool:
    return is_package(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "__main__"


class _Learner:
    def __init__(self, path: str, has_packages: bool) -> None:
        self._path = path
        self._has_packages = has_packages
        self._own = {"regroup", "sitecustomize", "usercustomize"}
        self._set: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in self._own or is_generated(name) or not is_import(sys._getframe(1)):
            return None
        if path is not None:
            self._note("installed", name, "")
            return None
        spec = resolve(name, self)
        if spec is not None:
            place = place_of(spec)
            if not is_installed(place):
                self._own.add(name)
                self._note("own", name, place)
            elif is_package(place) and self._set - _ADDRESSES and (name in _NATIVE or self._script_asks()):
                self._note("configured" if self._has_packages else "first", name, place)
            else:
                self._note("installed", name, place)
            self._has_packages |= is_package(place)
        return spec

    def watching(self, change: Callable[..., None]) -> Callable[..., None]:
        """Wraps `putenv` or `unsetenv`, which `os.environ` calls before it changes."""

        def watched(name: str | bytes, *value: str | bytes) -> None:
            same = os.environb.get(os.fsencode(name)) == (os.fsencode(value[0]) if value else None)
            change(name, *value)
            if same or os.fsdecode(name).startswith("REGROUP_"):
                return
            # What a package sets while it is imported, it sets in the template too.
            frame: FrameType | None = sys._getframe(1)
            while frame is not None and not (frame.f_code.co_name == "<module>" and _in_package(frame)):
                frame = frame.f_back
            if frame is None:
                self._set.add(os.fsdecode(name))

        watched.__name__ = watched.__qualname__ = change.__name__
        watched.__module__ = "os"
        return watched

    def _script_asks(self) -> bool:
        frame = sys._getframe(2)
        while frame.f_back is not None and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        return not _in_package(frame)

    def _note(self, kind: str, name: str, place: str) -> None:
        # The file is not kept open, since a script may close or count its descriptors.
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, os.fsencode(f"{kind}\t{name}\t{place}\t{' '.join(sorted(self._set))}\n"))
            finally:
                os.close(descriptor)
        except OSError:
            pass


def learn(path: str, has_packages: bool) -> None:
    # The file's existence tells the supervisor that this interpreter runs our `sitecustomize`.
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    learner = _Learner(path, has_packages)
    sys.meta_path.insert(0, learner)
    os.putenv = learner.watching(os.putenv)
    os.unsetenv = learner.watching(os.unsetenv)
