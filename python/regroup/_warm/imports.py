"""Imports modules into the template, and watches for what would make a fork of it differ from a new interpreter."""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any, NoReturn

from . import learner, procfs, randomness
from .hooks import Hooks
from .template import Template

#: On a machine with no idle core the template takes this share of one. A lower priority would do the same, but its
#: ranks would inherit that, and only root may undo it.
_BUSY_SHARE = 0.25
_SLICE = 0.02
#: While the ranks have imported within this many seconds they are not training, and the template keeps up with them.
_IN_STEP = 1
#: Forks can share these.
_HARMLESS = ("/dev/urandom", "/dev/random")


def within(name: str, packages: set[str]) -> str | None:
    """The one of `packages` that is `name`, or holds it."""
    while name and name not in packages:
        name = name.rpartition(".")[0]
    return name or None


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _importing() -> dict[str, Any]:
    """The globals of the module whose import is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return {} if frame is None else frame.f_globals


def _root_logger() -> tuple[int, list[object]] | None:
    """Its level and handlers, unless they are as Python left them."""
    logging = sys.modules.get("logging")
    if logging is None or (logging.root.level == logging.WARNING and not logging.root.handlers):
        return None
    return logging.root.level, list(logging.root.handlers)


class Importer:
    """An import cannot be undone. After one that forks cannot share, the template says so and ends."""

    def __init__(self, template: Template, lessons: str, excluded: set[str], watched: set[str]) -> None:
        self._template = template
        self._lessons = lessons
        self.excluded = excluded
        #: Every module that was looked for, found or not.
        self.sought: set[str] = set()
        #: The file of each top-level package, as it was just before its import.
        self.stamps: dict[str, tuple[int, int] | None] = {}
        self._watched = watched
        self.hooks = Hooks()
        self.streams = randomness.Streams(self.hooks)
        self._temporary: list[str] = []
        self.hooks.on_load("tempfile", self._watch_temporary)
        self._reads_of: dict[str, set[str]] = {}
        self._current = ""
        self._rested = time.process_time()

    def load(self, name: str) -> None:
        self._current = name
        self._reads_of[name] = set()
        descriptors, threads, logging = procfs.descriptors(), _thread._count(), _root_logger()
        environ: Any = type(os.environ)
        watching = Hooks()
        watching.after(environ, "__iter__", self._note_listing)
        read = environ.__getitem__
        environ.__getitem__ = self._watching(read)
        sys.meta_path.insert(0, self)
        try:
            __import__(name)
        except BaseException as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                self.spoil(name, f"it raises {type(error).__name__} when imported before the script")
        finally:
            sys.meta_path.remove(self)
            environ.__getitem__ = read
            watching.remove()
        self._template.watch_children()
        self.streams.look()
        for descriptor, target in procfs.descriptors().items():
            if descriptors.get(descriptor) != target and target not in _HARMLESS:
                self.spoil(name, f"it opens {target} when imported")
        threading = sys.modules.get("threading")
        if _thread._count() > threads or (threading and threading.active_count() > 1):
            self.spoil(name, "it starts a thread when imported")
        # The first rank to end would remove it for all.
        if any(map(os.path.exists, self._temporary)):
            self.spoil(name, "it makes a temporary file or folder when imported")
        if "multiprocessing.synchronize" in sys.modules and any("/shm/sem." in path for path in procfs.mapped_files()):
            self.spoil(name, "it makes a multiprocessing lock when imported")
        # Only the first `basicConfig` counts, and that may be the script's.
        if _root_logger() != logging:
            self.spoil(name, "it sets up the root logger when imported")
        procfs.end_openmp_threads()

    def check(self, name: str, variables: Sequence[str]) -> None:
        """The script had set `variables` by the time that it imported `name`."""
        for variable in self._reads_of.get(name, set()).intersection(variables):
            self.spoil(name, f"it reads {variable} when imported, which the script sets first")

    def changed(self) -> str | None:
        """The file of a package that has been installed anew. Looking at every module's would slow each restart."""
        return next((place for place, stamp in self.stamps.items() if _stamp(place) != stamp), None)

    def spoil(self, name: str, reason: str) -> NoReturn:
        self._template.send("Spoiled", module=name, reason=reason)
        for path in filter(os.path.exists, self._temporary):
            with suppress(OSError):
                sys.modules["shutil"].rmtree(path) if os.path.isdir(path) else os.unlink(path)
        os._exit(0)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        self.sought.add(name)
        if not learner.is_import(sys._getframe(1)):
            return None
        self._pace()
        if excluded := within(name, self.excluded):
            self.spoil(self._current, f"it imports {excluded}")
        spec = learner.resolve(name, self) if path is None else None
        if spec is not None:
            place = learner.place_of(spec)
            if learner.is_package(place) and spec.origin:
                self.stamps[place] = _stamp(place)
            elif not (learner.is_installed(place) or learner.is_generated(name)):
                self.spoil(self._current, f"it imports {name}, which is not an installed package")
        if name in self.hooks.awaited and (spec := spec or PathFinder.find_spec(name, path)):
            self.hooks.follow(spec)
        return spec

    def _watching(self, read: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def watched(environ: Any, key: Any) -> Any:
            if isinstance(key, (str, bytes)):
                self._note_read(os.fsdecode(key))
            return read(environ, key)

        return watched

    def _note_read(self, variable: str) -> None:
        self._reads_of[self._current].add(variable)
        if variable in self._watched:
            self._watched.remove(variable)
            self._template.send("Read", module=str(_importing().get("__name__", "a package")), variable=variable)

    def _note_listing(self, *_: object) -> None:
        """What a module looks up in a copy of the environment cannot be seen, so its text has to tell."""
        with suppress(OSError), open(_importing().get("__file__") or "", "rb") as file:
            text = file.read().replace(b"'", b'"')
            for variable in [name for name in self._watched if os.fsencode(f'"{name}"') in text]:
                self._note_read(variable)

    def _watch_temporary(self, tempfile: ModuleType) -> None:
        def made(path: str) -> None:
            # Older releases of torch make a folder for a generated module, and have no use for it once that is loaded.
            if not str(_importing().get("__name__")).startswith("torch."):
                self._temporary.append(path)

        self.hooks.after(tempfile, "mkdtemp", lambda path, *_, **__: made(path))
        self.hooks.after(tempfile, "mkstemp", lambda opened, *_, **__: made(opened[1]))

    def _pace(self) -> None:
        worked = time.process_time() - self._rested
        if worked >= _SLICE and not self._template.awaited:
            starting = time.time() - os.stat(self._lessons).st_mtime < _IN_STEP
            self._template.listen(0 if starting or procfs.has_idle_core() else min(worked * (1 / _BUSY_SHARE - 1), 1))
            self._rested = time.process_time()
