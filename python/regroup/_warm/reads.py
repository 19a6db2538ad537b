"""Sees which variables the modules of one import read and set."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from . import variables
from .history import History, Step, Use, source_names
from .hooks import Hooks


class _Listed(str):
    """A name or a value that came from a walk of the environment. To get one is not yet to read it."""


def importing() -> Iterator[FrameType]:
    """The frames of the modules whose import is running, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "hold":
        caller = frame.f_back
        if frame.f_code.co_name == "<module>" and caller and caller.f_code.co_name == "_call_with_frames_removed":
            yield frame
        frame = caller


def name_of(frame: FrameType) -> str:
    return str(getattr(frame.f_globals.get("__spec__"), "name", frame.f_globals.get("__name__")))


def _walker() -> FrameType:
    """The frame that is walking `os.environ`, past those of the mapping's own methods."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in ("os", "collections.abc", Hooks.__module__):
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
        self._listed: list[tuple[Use, dict[str, str], list[tuple[str, weakref.ref[_Listed]]]]] = []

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
        self._find_copies()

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
        if type(key) is _Listed:
            value = _Listed(get(environ, key))
            self._listed[-1][2].append((str(key), weakref.ref(value)))
            return value
        if isinstance(key, (str, bytes)):
            self._note_read(self._use(), os.fsdecode(key))
        return get(environ, key)

    def _walk(self, walk: Callable[[Any], Iterator[Any]], environ: Any) -> Iterator[Any]:
        """What a module picks from a walk cannot be seen, so its text has to tell."""
        use = self._use()
        files = {frame.f_code.co_filename for frame in (_walker(), next(importing(), _walker()))}
        use.sources |= files
        for variable in self._watched:
            if any(source_names(file, variable) for file in files):
                self._note_read(use, variable)
        found = {os.fsdecode(name): os.fsdecode(value) for name, value in environ._data.items()}
        self._listed.append((use, found, []))
        return map(_Listed, found) if environ is os.environ else walk(environ)

    def _find_copies(self) -> None:
        """A whole copy can be brought up to date in each rank. Any other value that was kept has been read."""
        for use, found, values in self._listed:
            kept = {name: value for name, held in values if (value := held()) is not None}
            if 2 * len(kept) > len(found):
                holders = [each for each in gc.get_referrers(*kept.values()) if isinstance(each, dict)]
                copies = [each for each in holders if each is not kept and 2 * len(each.keys() & kept) > len(kept)]
                use.copies += [(copy, found) for copy in copies]
                if copies:
                    continue
            for name in kept:
                self._note_read(use, name)
