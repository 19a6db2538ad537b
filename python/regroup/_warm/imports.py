"""Imports modules ahead of the ranks, and watches for what would make a fork differ from a new interpreter."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NoReturn

from .. import _imports
from . import openmp, procfs, recorder, statements, variables
from .hazards import Hazards
from .history import History, Reach, Step, extension_reads
from .hooks import Hooks
from .import_log import ImportLog, within
from .installs import Installs
from .randomness import RandomStreams
from .reads import Reads, importing, name_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .variables import Changes


class Importer:
    """The template's importer, which each spare inherits and goes on with."""

    def __init__(self, log: ImportLog, script_folder: str, limits: Limits) -> None:
        self._log = log
        self._script_folder = script_folder
        self.limits = limits
        self.history = History()
        self.installs = Installs()
        #: The top-level names that were looked for and are not the user's, found or not.
        self.sought: set[str] = set()
        self.steps = 0
        self._hooks = Hooks()
        self.streams = RandomStreams(self._hooks)
        self._hazards = Hazards(self._hooks, os.path.dirname(log.path))
        self._root = ""
        self._loaded: dict[str, ModuleSpec] = {}
        self._mapped = procfs.mapped_files()
        self._reach: Reach | None = None
        #: In a spare, the template's modules, whose writes to the environment its own imports must see.
        self._inherited = Reach(self.history)
        self._reads: Reads | None = None
        self._hooks.around(os, "system", self._start_program)
        _imports.on_load("subprocess", lambda module: self._hooks.around(module.Popen, "__init__", self._start_program))
        _imports.on_load("ctypes", lambda module: self._hooks.after(module.CDLL, "__getitem__", self._found_function))
        variables.follow()

    def go_on_in_spare(self, limits: Limits) -> None:
        self.limits = limits
        self.installs = Installs()
        self._inherited = self.reach()
        variables.follow()

    def reach(self) -> Reach:
        self._reach = self._reach or Reach(self.history)
        return self._reach

    def finish(self) -> None:
        self._hooks.remove()
        _imports.forget()

    def load(self, name: str, changes: Changes, members: Sequence[str] = ()) -> None:
        """Imports a module as a rank did that had made these changes, and then takes them back."""
        self.steps += 1
        self._root, self._loaded, self._reach = name, {}, None
        step = Step(self.steps, self._log.newest, changes)
        watched = self.limits.own | self.limits.per_attempt | self._log.unsteady
        variables.become(changes)
        self._hazards.begin()
        self._reads = Reads(self.history, step, name, watched, self._read)
        with self._reads.watching():
            self._import(name, members)
        self._reads = None
        variables.become({})
        self.streams.look()
        before, self._mapped = self._mapped, procfs.mapped_files()
        if hazard := self._hazards.found(self._mapped - before):
            self.refuse("rank", name, hazard)
        if "spare" in self.limits.others and self._hazards.has_temporary():
            self.refuse("spare", name, "it makes a temporary file or folder when imported")
        libraries = [path for path in self._mapped - before if ".so" in path]
        for path in libraries:
            self.installs.note_file(path)
        openmp.note(changes)
        self._note_native(step, libraries)
        procfs.end_openmp_threads()

    def refuse(self, to: str, module: str, reason: str) -> NoReturn:
        """Leaves a module, and those whose import is waiting for it, to the spares or to the ranks."""
        self._log.leave(to, [module, *map(name_of, importing()), self._root])
        self.limits.refused(to, module, reason)
        self.undo()

    def undo(self) -> NoReturn:
        self._hazards.clean_up()
        self.limits.undo()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        is_import = recorder.is_import(sys._getframe(1))
        spec = recorder.resolve(name, self, path)
        self.installs.note(name, path, spec)
        is_own = path is None and spec is not None and not recorder.is_installed(recorder.place_of(spec))
        if path is None and not is_own:
            self.sought.add(name)
        if spec is None or not is_import:
            return spec
        self.limits.pace()
        importer = self._importer()
        for to in self.limits.others:
            if (left := within(name, self._log.left[to])) is not None:
                self.refuse(to, importer, f"it imports {left}")
        if is_own and not recorder.is_generated(name):
            self.refuse("rank", importer, f"it imports {name}, which is not an installed package")
        self._loaded[name] = spec
        self.history.imports[name] = {name.rpartition(".")[0]}
        self._note_import(name)
        return spec

    def _import(self, name: str, members: Sequence[str]) -> None:
        statements.watch(sys.modules, self._note_import)
        sys.meta_path.insert(0, self)
        # Packages look for others, and must find what they would in a rank.
        sys.path.insert(0, self._script_folder)
        try:
            __import__(name, fromlist=members)
        except BaseException as error:
            if not (isinstance(error, ModuleNotFoundError) and within(name, {str(error.name)})):
                self.refuse("rank", name, f"it raises {type(error).__name__} when imported before the script")
        finally:
            if self._script_folder in sys.path:
                sys.path.remove(self._script_folder)
            sys.meta_path.remove(self)
            statements.watch((), self._note_import)

    def _importer(self) -> str:
        return next(map(name_of, importing()), self._root)

    def _note_import(self, name: str) -> None:
        for importer in importing():
            self.history.imports.setdefault(name_of(importer), set()).add(name)
            break
        for use in self._inherited.take(name):
            for variable in use.writes.keys() - variables.changes.keys():
                variables.put(variable, use.writes[variable])

    def _read(self, module: str, variable: str) -> None:
        to = "spare" if variable in self.limits.own else "rank"
        self.refuse(to, module, f"it reads {variable} when imported, which is new in each attempt")

    def _start_program(self, start: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._reads is not None:
            self._reads.note_unseen()
        return start(*args, **options)

    def _found_function(self, _: object, __: object, name: object) -> None:
        if self._reads is not None and str(name).endswith("getenv"):
            self._reads.note_unseen()

    def _note_native(self, step: Step, libraries: list[str]) -> None:
        """Notes the libraries of an import, which may have read variables where Python cannot see."""
        for name, spec in self._loaded.items():
            if not recorder.is_package(spec.origin or ""):
                continue
            is_extension = isinstance(spec.loader, ExtensionFileLoader)
            if libraries and (name == self._root or is_extension):
                self.history.use(name, step).libraries = libraries
            if is_extension and self.limits.own and (own := extension_reads(spec.origin or "")):
                self._read(name, own)
            use = self.history.uses.get(name)
            for variable in filter(use.may_read, self._log.unsteady) if use else ():
                self._read(name, variable)


class Limits:
    """What a process may import, and what it does about the rest."""

    def __init__(
        self,
        own: set[str],
        per_attempt: set[str],
        pace: Callable[[], None],
        refused: Callable[[str, str, str], None],
        undo: Callable[[], NoReturn],
    ) -> None:
        #: The variables that this process cannot know: a rank's own, and those that are new in each attempt.
        self.own = own
        self.per_attempt = per_attempt
        #: To whom it leaves modules.
        self.others = ("rank", "spare") if own else ("rank",)
        self.pace = pace
        self.refused = refused
        self.undo = undo
