"""The names and values that a walk of `os.environ` gives. They are strings that note what is done with them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from .history import Use


def _plain(text: object) -> Any:
    return str.__str__(text) if isinstance(text, (Name, _Value)) else text


class Name(str):
    walk: Walk

    def startswith(self, prefix: Any, *bounds: Any) -> bool:
        self.walk.use.prefixes.update(prefix if isinstance(prefix, tuple) else [prefix])
        return super().startswith(prefix, *bounds)

    def lower(self) -> str:
        self.walk.use.lowers_names = True
        return super().lower()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (_plain(self),)


class _Value(str):
    note_use: Callable[[], None]

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (_plain(self),)


def _noting(operation: Callable[..., object]) -> Callable[..., object]:
    def noted(value: _Value, *args: object, **options: object) -> object:
        value.note_use()
        return operation(_plain(value), *args, **options)

    return noted


for _name in ("__eq__", "__ne__", "__str__", "__format__", "__add__", "lower", "upper", "strip", "split"):
    setattr(_Value, _name, _noting(getattr(str, _name)))
for _number in (int, float):
    setattr(_Value, f"__{_number.__name__}__", _noting(_number))


class Walk:
    def __init__(self, use: Use, found: dict[str, str]) -> None:
        self.use = use
        self._found = found
        self._values: list[tuple[str, weakref.ref[_Value]]] = []
        self._used: set[str] = set()

    def names(self) -> list[Name]:
        names = [Name(name) for name in self._found]
        for name in names:
            name.walk = self
        return names

    def value(self, name: Name, text: str) -> str:
        """To get one is not yet to read it."""
        value, variable = _Value(text), _plain(name)
        value.note_use = lambda: self._used.add(variable)
        self._values.append((variable, weakref.ref(value)))
        return value

    def finish(self) -> set[str]:
        """The variables that the import has picked. Whole copies go to the use, to be brought up to date in a rank."""
        picked = set() if self._is_most(len(self._used)) else set(self._used)
        kept = {name: value for name, held in self._values if (value := held()) is not None}
        holders = gc.get_referrers(*kept.values()) if self._is_most(len(kept)) else []
        dicts = (each for each in holders if isinstance(each, dict) and each is not kept)
        copies = [each for each in dicts if 2 * len(each.keys() & kept) > len(kept)]
        for copy in copies:
            items = [(_plain(name), _plain(value)) for name, value in copy.items()]
            copy.clear()
            copy.update(items)
            self.use.copies.append((copy, self._found))
        return picked if copies else picked | kept.keys()

    def _is_most(self, count: int) -> bool:
        return 2 * count > len(self._found)
