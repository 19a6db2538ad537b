"""Sees the imports of modules that are loaded already, of which no finder hears."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

_names: Container[str] = ()
_action: Callable[[str], None] | None = None
_machinery: Any = sys.modules["_frozen_importlib"]
_import: Any = builtins.__import__
_import_module: Any = _machinery._gcd_import


def watch(names: Container[str], action: Callable[[str], None]) -> None:
    """Calls `action` before each import of one of `names`, in place of any earlier action."""
    global _names, _action
    if _action is None:
        for function in (_statement, _call):
            # Tracebacks, warnings and torch.compile pass over the frames of the import system.
            function.__code__ = function.__code__.replace(co_filename=_import_module.__code__.co_filename)
        vars(builtins)["__import__"] = _statement
        _machinery._gcd_import = _call
    _names, _action = names, action


def _see(name: str, package: object, level: int, members: Sequence[str] | None) -> None:
    if _action is None or type(name) is not str:
        return
    if level and isinstance(package, str):
        base = package.rsplit(".", level - 1)[0]
        name = f"{base}.{name}" if name else base
    loaded = name
    while loaded and loaded not in sys.modules:
        loaded = loaded.rpartition(".")[0]
    if loaded in _names:
        _action(loaded)
    for member in members or ():
        if (inner := f"{name}.{member}") in _names:
            _action(inner)


def _statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    _see(name, globals.get("__package__") if level and isinstance(globals, dict) else None, level, fromlist)
    return _machinery._call_with_frames_removed(_import, name, globals, locals, fromlist, level)


def _call(name: str, package: str | None = None, level: int = 0) -> Any:
    """What `importlib.import_module` calls."""
    _see(name, package, level, None)
    return _import_module(name, package, level)
