"""Sees which variables the modules of one import read and set."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from . import variables
from .history import History, Step, Use
from .hooks import Hooks
from .walks import Name, Walk

#: These walk the environment, or start programs, for their callers.
_WRAPPERS = ("os", "collections.abc", "subprocess", "ctypes")


def importing() -> Iterator[FrameType]:
    """The frames of the modules whose import is running, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "serve_template":
        caller = frame.f_back
        if frame.f_code.co_name == "<module>" and caller and caller.f_code.co_name == "_call_with_frames_removed":
            yield frame
        frame = caller


def name_of(frame: FrameType) -> str:
    return str(getattr(frame.f_globals.get("__spec__"), "name", frame.f_globals.get("__name__")))


def _caller() -> FrameType:
    """The innermost frame that is a package's own."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__") in _WRAPPERS or frame.f_globals.get("__package__") == __package__
    ):
        frame = frame.f_back
    return frame


class Reads:
    def __init__(
        self, history: History, step: Step, root: str, watched: Collection[str], on_read: Callable[[str, str], None]
    ) -> None:
        """`on_read` hears of each read of one of `watched`, with the module and the variable."""
        self._history = history
        self._step = step
        self._root = root
        self._watched = watched
        self._on_read = on_read
        self._before = variables.changes
        self._writers: dict[str, Use] = {}
        self._walks: list[Walk] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        hooks = Hooks()
        hooks.around(type(os.environ), "__getitem__", self._get)
        hooks.around(type(os.environ), "__iter__", self._walk)
        variables.listener = self._note_write
        try:
            yield
        finally:
            variables.listener = None
            hooks.remove()
        for variable in variables.differing(self._before, variables.changes):
            self._writers[variable].writes[variable] = variables.changes.get(variable, variables.given(variable))
        for walk in self._walks:
            for variable in (*walk.finish(), *filter(walk.use.names, self._watched)):
                self._note_read(walk.use, variable)

    def note_unseen(self) -> None:
        """For code that may read variables where Python cannot see. Its text has to tell which."""
        use = self._use()
        use.sources |= {frame.f_code.co_filename for frame in (_caller(), next(importing(), _caller()))}
        for variable in filter(use.names, self._watched):
            self._note_read(use, variable)

    def _use(self) -> Use:
        return self._history.use(next(map(name_of, importing()), self._root), self._step)

    def _note_read(self, use: Use, variable: str) -> None:
        # What the import has set itself, it would set in any rank.
        if variable not in variables.differing(self._before, variables.changes):
            use.reads.add(variable)
            if variable in self._watched:
                self._on_read(use.module, variable)

    def _note_write(self, variable: str) -> None:
        self._step.touched.add(variable)
        self._writers[variable] = self._use()

    def _get(self, get: Callable[[Any, Any], Any], environ: Any, key: Any) -> Any:
        if type(key) is Name and key.walk in self._walks:
            return key.walk.value(key, get(environ, key))
        if isinstance(key, (str, bytes)):
            self._note_read(self._use(), str(os.fsdecode(key)))
        return get(environ, key)

    def _walk(self, walk: Callable[[Any], Iterator[Any]], environ: Any) -> Iterator[Any]:
        self.note_unseen()
        if environ is not os.environ:
            return walk(environ)
        found = {os.fsdecode(name): os.fsdecode(value) for name, value in vars(environ)["_data"].items()}
        self._walks.append(Walk(self._use(), found))
        return iter(self._walks[-1].names())
