"""The template of a script: it imports what the ranks' lessons name, as they arrive."""

from __future__ import annotations

import _socket
import os
import sys
from collections import deque
from contextlib import suppress
from importlib.machinery import PathFinder

from . import learner
from .imports import Importer, within
from .template import Contents, Template, never_returning_on_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message


def hold(address: str) -> bool:
    """Returns only in a new rank, whose script should then run. It says whether the rank has any package yet."""
    with never_returning_on_error():
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        channel.connect(address)
        packages = _Packages()
        order = Template(channel, packages).serve()
        sys.argv[len(sys.argv) - len(order["args"]) :] = order["args"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[1:] = order["command"][1:]
        packages.replay()
        return packages.any


def _own_folders() -> list[str]:
    """Where a rank looks for the user's modules, before it looks among the installed ones."""
    script = os.path.realpath(sys.argv[0])
    first = os.getcwd() if sys.argv[0] in ("-m", "-c") else script if os.path.isdir(script) else os.path.dirname(script)
    return [folder for folder in (first, *sys.path) if not learner.is_installed(folder + os.sep)]


class _Packages(Contents):
    def begin(self, template: Template, prepare: Message) -> None:
        self._template = template
        self._lessons: str = prepare["lessons"]
        self._importer = Importer(template, self._lessons, set(prepare["excluded"]), set(prepare["watched"]))
        self._own_folders = _own_folders()
        self._read_to = 0
        self._heard: set[bytes] = set()
        self._queue: deque[str] = deque()
        self._own: set[str] = set()
        #: Packages with a module that is left out. Their later modules are likely to import it.
        self._cut_short: set[str] = set()
        self._set_before: dict[str, set[str]] = {}
        self._printed = {descriptor: f"{self._lessons}.{os.getpid()}.{descriptor}" for descriptor in (1, 2)}
        for descriptor, path in self._printed.items():
            opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(opened, descriptor)
            os.close(opened)
        if prepare["guess"]:
            from .guess import likely_imports

            self._queue.extend(likely_imports(sys.argv[0]))

    def work(self) -> bool:
        self._read_lessons()
        importer = self._importer
        while self._queue:
            name = self._queue.popleft()
            if name in importer.excluded:
                self._cut_short.add(name.partition(".")[0])
            if name in sys.modules or name in importer.sought or within(name, self._cut_short | self._own):
                continue
            importer.load(name)
            importer.sought.add(name)
            importer.check(name, sorted(self._set_before.get(name, ())))
            return True
        return False

    def facts(self) -> Message:
        return {"changed": self._importer.changed(), "hidden": self._hidden()}

    @property
    def any(self) -> bool:
        return bool(self._importer.stamps)

    def forked(self) -> None:
        self._importer.hooks.remove()
        self._importer.streams.part()

    def replay(self) -> None:
        """Prints what the imports printed, and forgets what the user's folders held."""
        for descriptor, path in self._printed.items():
            with suppress(OSError), open(path, "rb") as printed, open(descriptor, "wb", closefd=False) as stream:
                stream.write(printed.read())
        for folder, finder in list(sys.path_importer_cache.items()):
            if finder is None or not learner.is_installed(folder + os.sep):
                del sys.path_importer_cache[folder]

    def _read_lessons(self) -> None:
        with open(self._lessons, "rb") as file:
            file.seek(self._read_to)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        self._read_to += len(text)
        for line in text.splitlines():
            if line not in self._heard and line.count(b"\t") == 3:
                self._heard.add(line)
                self._learn(*os.fsdecode(line).split("\t"))

    def _learn(self, kind: str, name: str, place: str, set_before: str) -> None:
        variables = set_before.split()
        if kind in ("configured", "first"):
            self._template.send("Configured", module=name, variables=variables, first=kind == "first")
            if name in sys.modules:
                self._importer.spoil(name, f"the script sets {', '.join(variables)} before it imports it")
            self._importer.excluded.add(name)
            self._cut_short.add(name)
        elif kind == "own":
            self._own.add(name)
        elif place and (ours := self._place_of(name)) != place:
            # If the template finds none, the module is in a folder that a package puts on the path, as setuptools does.
            (self._cut_short if ours is None else self._own).add(name)
        else:
            self._importer.check(name, variables)
            self._set_before.setdefault(name, set()).update(variables)
            self._queue.append(name)

    def _place_of(self, name: str) -> str | None:
        spec = learner.resolve(name, None)
        return None if spec is None else learner.place_of(spec)

    def _hidden(self) -> str | None:
        """A module of the user's that a new interpreter would find in place of one that the template has."""
        taken = self._importer.sought | sys.modules.keys()
        for name in self._own & taken:
            return name
        for folder in self._own_folders:
            with suppress(OSError):
                for name in taken.intersection(entry.partition(".")[0] for entry in os.listdir(folder)):
                    spec = PathFinder.find_spec(name, [folder]) if name not in _NEVER_HIDDEN else None
                    if spec is not None and spec.origin is not None:
                        return name
        return None


_NEVER_HIDDEN = frozenset(["regroup", "sitecustomize", "__main__", *sys.builtin_module_names])
