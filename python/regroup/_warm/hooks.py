"""Lets the template see what packages do with a module, without importing that module for them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


class Hooks:
    def __init__(self) -> None:
        self.awaited: dict[str, Callable[[ModuleType], None]] = {}
        self._originals: list[tuple[object, str, object]] = []

    def on_load(self, name: str, action: Callable[[ModuleType], None]) -> None:
        """Runs `action` as soon as the module has loaded, before its importer can use it."""
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self.awaited[name] = action

    def follow(self, spec: ModuleSpec) -> None:
        """Call it when one of `awaited` has been found."""
        loader: Any = spec.loader
        if not isinstance(loader, SourceFileLoader):
            return

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            self.awaited.pop(spec.name)(module)

        vars(loader)["exec_module"] = exec_module

    def after(self, owner: object, name: str, action: Callable[..., object]) -> None:
        """Gives `action` the result and then the arguments of each call of a function, until `remove`."""
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def watched(*args: object, **options: object) -> object:
            result = original(*args, **options)
            # A package may have kept this function for itself.
            if self._originals:
                action(result, *args, **options)
            return result

        self._originals.append((owner, name, original))
        setattr(owner, name, watched)

    def remove(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if getattr(getattr(owner, name), "__wrapped__", None) is original:
                setattr(owner, name, original)
