"""Before any rank has run the import log is empty, so a first start goes by the text of the script."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from . import recorder
from .import_log import ImportRecord
from .places import script_folder

#: These import torch._dynamo when first used, which takes as long as importing torch.
_USES_DYNAMO = re.compile(rb"optim|DistributedDataParallel|torch\.compile")
_ENVIRON = ("os.environ", "environ")


def _setting(statement: ast.stmt) -> tuple[object, object] | None:
    """The name and the value in `os.environ["NAME"] = "value"`, or in such a call of `setdefault`."""
    parts: list[ast.expr] = []
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Subscript):
        parts = [target.slice, statement.value] if ast.unparse(target.value) in _ENVIRON else []
    elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        owner, _, method = ast.unparse(call.func).rpartition(".")
        parts = call.args if owner in _ENVIRON and method == "setdefault" else []
    values = [part.value for part in parts if isinstance(part, ast.Constant)]
    if len(values) != 2 or (isinstance(statement, ast.Expr) and str(values[0]) in os.environ):
        return None
    return values[0], values[1]


class _Reader:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: set[str] = set()
        self._changes: dict[str, str] = {}
        self.uses_dynamo = False

    def read(self, path: str) -> Iterator[ImportRecord]:
        if path in self._files:
            return
        self._files.add(path)
        try:
            with open(path, "rb") as file:
                text = file.read()
            statements = ast.parse(text).body
        except (OSError, SyntaxError, ValueError):
            return
        self.uses_dynamo |= _USES_DYNAMO.search(text) is not None
        for statement in statements:
            name, value = _setting(statement) or (None, None)
            if isinstance(name, str) and isinstance(value, str) and os.environ.get(name) != value:
                self._changes = {**self._changes, name: value}
            elif isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from self.imported(alias.name, [])
            elif isinstance(statement, ast.ImportFrom):
                module, members = statement.module or "", [alias.name for alias in statement.names]
                if statement.level:
                    package = os.path.normpath(os.path.join(path, *[os.pardir] * statement.level))
                    yield from self._read_within(package, module.split(".") if module else [], members)
                else:
                    yield from self.imported(module, members)

    def _read_within(self, package: str, parts: list[str], members: list[str]) -> Iterator[ImportRecord]:
        """Reads a module of the user's package, those on the way to it, and those of its members that are modules."""
        for steps in (*(parts[: end + 1] for end in range(len(parts))), *([*parts, each] for each in members)):
            stem = os.path.join(package, *steps)
            yield from self.read(os.path.join(stem, "__init__.py") if os.path.isdir(stem) else f"{stem}.py")

    def imported(self, name: str, members: list[str]) -> Iterator[ImportRecord]:
        top, *parts = name.split(".")
        own = PathFinder.find_spec(top, [self._folder])
        spec = own if own is not None and own.origin else recorder.resolve(top, None) or own
        if spec is None or top == "regroup":
            return
        if recorder.is_installed(recorder.place_of(spec)):
            record = ImportRecord(name, "", -1, False)
            record.changes[-1], record.members = self._changes, members
            yield record
            return
        if spec.origin:
            yield from self.read(spec.origin)
        for package in spec.submodule_search_locations or ():
            yield from self._read_within(package, parts, members)

    def read_program(self) -> Iterator[ImportRecord]:
        if sys.argv[0] != "-m":
            return self.read(sys.argv[1 if sys.argv[0] == "-c" else 0])
        # Python 3.9 has no `orig_argv`.
        name = next(iter(getattr(sys, "orig_argv", [])[-len(sys.argv) :]), "__main__")
        # An installed module that is to run as the program must not be imported as well.
        return (each for each in self.imported(name, ["__main__"]) if each.name != name)


def likely_imports() -> list[ImportRecord]:
    """The installed modules that the script and its own modules import at their top level. A rank checks the guess."""
    reader = _Reader(script_folder())
    found: dict[str, ImportRecord] = {}
    for record in reader.read_program():
        first = found.setdefault(record.name, record)
        first.members = [*{*first.members, *record.members}]
    if reader.uses_dynamo and any(name.partition(".")[0] == "torch" for name in found):
        found.update((record.name, record) for record in reader.imported("torch._dynamo", []))
    return list(found.values())
