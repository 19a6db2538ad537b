"""Lets the template see what packages do with a function."""

from __future__ import annotations

import functools
from collections.abc import Callable


class Hooks:
    def __init__(self) -> None:
        self._originals: list[tuple[object, str, object]] = []

    def around(self, owner: object, name: str, action: Callable[..., object]) -> None:
        """Calls `action` in place of a function, with the function and then its arguments, until `remove`."""
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def watched(*args: object, **options: object) -> object:
            # A package may have kept this function for itself.
            return action(original, *args, **options) if self._originals else original(*args, **options)

        self._originals.append((owner, name, original))
        setattr(owner, name, watched)

    def after(self, owner: object, name: str, action: Callable[..., object]) -> None:
        """Gives `action` the result and then the arguments of each call of a function, until `remove`."""

        def call(original: Callable[..., object], /, *args: object, **options: object) -> object:
            result = original(*args, **options)
            action(result, *args, **options)
            return result

        self.around(owner, name, call)

    def remove(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if getattr(getattr(owner, name), "__wrapped__", None) is original:
                setattr(owner, name, original)
