"""
What a job knows of its imports. It is kept in a file, to which ranks, templates and spares all append.

Each line has fields with tabs between them:

    early MODULE PLACE ATTEMPT SLOT CHANGES  a rank imported an installed module, before its first collective
    late  MODULE PLACE ATTEMPT SLOT CHANGES  the same, after it
    own   MODULE                             a rank imported a top-level module of the user's
    stale VARIABLE ATTEMPT                   a warm rank did not set the variable as its packages were prepared with
    spare MODULE...                          only a process of one rank can import these
    rank  MODULE...                          nothing can import these in advance

PLACE is where a top-level module was found, SLOT is the rank's index on its node, and CHANGES is the JSON of how the
rank's environment differed from the launcher's by then.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterator, Sequence

from .. import _wire
from . import recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .variables import Changes

#: Each module that is turned down costs an undone import. After this many, so is the rest of its package.
_MAX_REFUSALS = 16


def within(name: str, packages: Container[str]) -> str | None:
    """The one of `packages` that is `name`, or holds it."""
    while name and name not in packages:
        name = name.rpartition(".")[0]
    return name or None


class ImportRecord:
    """A module, as the newest attempt that imported it did."""

    __slots__ = ("attempt", "changes", "earlier", "late", "members", "name", "place")

    def __init__(self, name: str, place: str, attempt: int, late: bool) -> None:
        self.name = name
        self.place = place
        self.attempt = attempt
        self.late = late
        #: What a guess takes from the module, which may be loaded only then.
        self.members: Sequence[str] = ()
        #: By slot. A guess has the slot -1.
        self.changes: dict[int, Changes] = {}
        #: The same from earlier attempts. A rank that had the module from its spare has not recorded it again.
        self.earlier: dict[int, Changes] = {}

    def for_slot(self, slot: int) -> Changes | None:
        known = {**self.earlier, **self.changes}
        return known.get(slot, self.changes.get(-1))


class ImportLog:
    def __init__(self, path: str, first: int) -> None:
        """The imports of attempts before `first` are passed over: that one was cold, and packages may have changed."""
        self.path = path
        self._first = first
        #: In the order in which their imports began.
        self.modules: dict[str, ImportRecord] = {}
        self.own: set[str] = set()
        self.newest = -1
        #: The modules that are left to the spares, and those that are left to the ranks themselves.
        self.left: dict[str, set[str]] = {"spare": set(), "rank": set()}
        self._refusals: dict[tuple[str, str], set[str]] = {}
        self._stale: dict[str, set[str]] = {}
        self._changes: dict[str, Changes] = {}
        self._read_to = 0

    @property
    def unsteady(self) -> set[str]:
        """The variables that the script sets anew in each attempt. A single change may have been an edit."""
        return {variable for variable, attempts in self._stale.items() if len(attempts) > 1}

    def leave(self, to: str, modules: list[str]) -> None:
        recorder.append(self.path, to, *modules)

    def is_left(self, name: str, to: str) -> bool:
        refusals = self._refusals.get((to, name.partition(".")[0]), ())
        return len(refusals) >= _MAX_REFUSALS or within(name, self.left[to]) is not None

    def read(self) -> Iterator[ImportRecord]:
        """Gives each record that is new, or that has other variables than before."""
        with open(self.path, "rb") as file:
            file.seek(self._read_to)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        self._read_to += len(text)
        changed: dict[str, None] = {}
        for line in os.fsdecode(text).split("\n"):
            kind, *fields = line.split("\t")
            if kind in ("early", "late") and len(fields) == 5 and self._add(kind == "late", *fields):
                changed[fields[0]] = None
            elif kind == "own":
                self.own.update(fields)
            elif kind == "stale" and len(fields) == 2:
                self._stale.setdefault(fields[0], set()).add(fields[1])
            elif kind in self.left and fields:
                self.left[kind].update(fields)
                self._refusals.setdefault((kind, fields[-1].partition(".")[0]), set()).add(fields[-1])
        return (self.modules[name] for name in changed)

    def _add(self, late: bool, name: str, place: str, attempt: str, slot: str, text: str) -> bool:
        if text not in self._changes:
            self._changes[text] = _wire.decode(text.encode())
        changes, old = self._changes[text], self.modules.get(name)
        if int(attempt) < max(self._first, old.attempt if old else 0):
            return False
        is_new = old is None or old.changes.get(int(slot)) != changes
        if old is None or int(attempt) > old.attempt:
            self.modules[name] = ImportRecord(name, place, int(attempt), late)
            self.modules[name].earlier = {**old.earlier, **old.changes} if old else {}
        self.modules[name].changes[int(slot)] = changes
        self.newest = max(self.newest, int(attempt))
        return is_new
