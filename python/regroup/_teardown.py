"""What a rank tells of itself while it ends, so that the supervisor waits for its work and for nothing else."""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import gc
import os
import sys

from . import _probe, _stacks
from ._frames import classify
from ._imports import on_load
from ._loader import SIGNAL_HANDLING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from ._link import Link

    Place = list[tuple[object, int]]

_followed: Link | None = None


def start(is_inert: Callable[[object], bool]) -> None:
    """Call it on the main thread. `is_inert` knows the handlers of SIGTERM that have nothing to do after a failure."""
    activity = _Activity(_thread.get_ident(), is_inert)
    if os.environ.get("REGROUP_PROBE_PID") == str(os.getpid()):
        _follow(activity)
    elif sys.argv == ["-c"] and _is_resource_tracker():
        # It frees the ranks' shared memory once they are gone, so a SIGKILL for their group must not reach it.
        os.setpgid(0, 0)
    else:
        # A wrapper's child becomes the rank when it loads torch.
        on_load(SIGNAL_HANDLING, lambda _: _follow(activity))


def _is_resource_tracker() -> bool:
    try:
        with open("/proc/self/cmdline", "rb") as command:
            return b".resource_tracker import main" in command.read() and os.getpgrp() != os.getpid()
    except OSError:
        return False


def _follow(activity: _Activity) -> None:
    global _followed
    link = _probe.link()
    if link is None or link is _followed:
        return
    _followed = link
    link.on("ActivityRequest", lambda _: link.send("Activity", **activity.look()))
    atexit.register(_LastExitHandler(link).run)


def _place(frame: FrameType | None) -> Place:
    return [(each.f_code, each.f_lasti) for each in _stacks.frames_of(frame)]


def _is_in(frame: FrameType, *paths: str) -> bool:
    return any(each.f_code.co_filename.endswith(paths) for each in _stacks.frames_of(frame))


def _waits_for_work(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(("/threading.py", "/selectors.py", "/futures/thread.py"))


class _Activity:
    """Compares the threads' places with those of the first look, which comes just before the signal."""

    def __init__(self, main: int, is_inert: Callable[[object], bool]) -> None:
        self._main = main
        self._is_inert = is_inert
        self._first: dict[int, Place] | None = None
        self._last: Place = []

    def look(self) -> dict[str, object]:
        handler = _signal.getsignal(_signal.SIGTERM)
        kind = "inert" if self._is_inert(handler) else "python" if callable(handler) else "native"
        return {"handler": kind, "state": self._state()}

    def _state(self) -> str:
        frames = _stacks.current_frames()
        places = {thread: _place(frame) for thread, frame in frames.items()}
        if self._first is None:
            self._first = places
        moved = {thread for thread, place in places.items() if place != self._first.get(thread)}
        main = frames.pop(self._main, None)
        last, self._last = self._last, _place(main)
        if main is None or _is_in(main, "/subprocess.py"):
            return "working"
        if any(thread in moved and not _waits_for_work(frame) for thread, frame in frames.items()):
            return "working"
        kind = classify(main)[0]
        if kind in ("call", "meeting", "handle") or (kind == "idle" and _is_in(main, "/utils/data/dataloader.py")):
            return "waiting"
        if self._main not in moved:
            return "unmoved"
        return "paused" if kind != "idle" and last == self._last else "working"


class _LastExitHandler:
    """Python lets go of its exit handlers once all have run, those too that were registered before this one."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._files: list[Any] | None = None

    def run(self) -> None:
        if not self._link.closed and (self._link.ended is not None or hasattr(sys, "last_value")):
            self._files = [each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)]

    def __del__(self) -> None:
        if self._files is None:
            return
        # The rest of Python's shutdown would do this, after seconds of freeing objects, and may be cut short.
        compressed = [file for file in self._files if type(file).__module__ in ("gzip", "bz2", "lzma")]
        for action, files in (("flush", self._files), ("close", compressed), ("flush", self._files)):
            for file in files:
                try:
                    if file.writable():
                        getattr(file, action)()
                except Exception:
                    pass
        self._link.send("Finalizing")
        self._link.flush(2)
