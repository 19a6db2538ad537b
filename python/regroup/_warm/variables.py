"""Follows how this process has changed the environment that the launcher gave it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Optional

    #: The variables that differ from the launcher's. None is one that has been removed.
    Changes = Mapping[str, Optional[str]]

#: It is replaced at each change, so it can be kept.
changes: Changes = {}
#: Hears the name of each variable that is set or removed.
listener: Callable[[str], None] | None = None
_given: dict[str, str] | None = None


def follow() -> None:
    """Takes the environment as it is now for the launcher's."""
    global _given, changes
    if _given is None:
        # `os.environ` calls these too.
        os.putenv, os.unsetenv = _watching(os.putenv), _watching(os.unsetenv)
    _given, changes = dict(os.environ), {}


def _watching(change: Callable[..., None]) -> Callable[..., None]:
    def watched(key: str | bytes, *text: str | bytes) -> None:
        global changes
        change(key, *text)
        name, value = os.fsdecode(key), os.fsdecode(text[0]) if text else None
        if not name.startswith("REGROUP_"):
            others = {other: was for other, was in changes.items() if other != name}
            changes = others if value == given(name) else {**others, name: value}
            if listener is not None:
                listener(name)

    watched.__name__ = watched.__qualname__ = change.__name__
    watched.__module__ = "os"
    return watched


def given(name: str) -> str | None:
    return (_given or {}).get(name)


def put(name: str, value: str | None) -> None:
    if value is not None:
        os.environ[name] = value
    elif os.environ.pop(name, None) is None:
        os.unsetenv(name)


def differing(one: Changes, other: Changes) -> list[str]:
    if one == other:
        return []
    return sorted(name for name in {*one, *other} if one.get(name, False) != other.get(name, False))


def become(wanted: Changes) -> None:
    """Leaves the environment with these changes and no others."""
    for name in differing(changes, wanted):
        put(name, wanted.get(name, given(name)))
