"""Acts on a module as soon as the script has loaded it, without importing that module for it."""

from __future__ import annotations

import sys

# `importlib.machinery` would cost every rank a millisecond.
from _frozen_importlib_external import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], None]

_awaited: dict[str, list[Action]] = {}
_watched: dict[str, Callable[[bool], None]] = {}


class _Finder:
    """Comes just before `PathFinder`, and returns its spec with a loader that also runs the waiting actions."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _awaited else None
        loader: Any = spec and spec.loader
        if not isinstance(loader, SourceFileLoader):
            return spec

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            tell: Callable[[bool], None] = _watched.pop(name, lambda _: None)
            tell(False)
            try:
                loader.exec_module(module)
            finally:
                tell(True)
            for action in _awaited.pop(name, ()):
                action(module)

        vars(loader)["exec_module"] = exec_module
        return spec


def on_load(name: str, action: Action) -> None:
    """Runs `action` once the module has loaded, before its importer can use it; at once if it is loaded already."""
    if name in sys.modules:
        return action(sys.modules[name])
    _awaited.setdefault(name, []).append(action)
    finders: list[Any] = sys.meta_path
    if _Finder not in finders:
        finders.insert(finders.index(PathFinder) if PathFinder in finders else len(finders), _Finder)


def around_load(name: str, tell: Callable[[bool], None]) -> None:
    """Calls `tell` with False before the module loads, and with True when that is over. Not if it is loaded already."""
    if name not in sys.modules:
        _watched[name] = tell
        on_load(name, lambda _: None)


def forget() -> None:
    """Drops the actions that are still waiting."""
    _awaited.clear()
    _watched.clear()
