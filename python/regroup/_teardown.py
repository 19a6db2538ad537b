"""Reports what a rank is doing while it ends, so that the supervisor waits for real work and for nothing else."""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import gc
import os
import sys
from posix import _exit

from . import _exit_status, _probe, _stacks, _uncaught
from ._frames import classify
from ._imports import on_load
from ._loader import SIGNAL_HANDLING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from ._link import Link

    Stack = list[tuple[object, int]]

#: Classes that are not streams, and whose files are complete only once they are closed.
_ARCHIVES = (("zipfile", "ZipFile"), ("shelve", "Shelf"))

_attached_link: Link | None = None


def start(is_inert: Callable[[object], bool]) -> None:
    """Call it on the main thread. `is_inert` knows the handlers of SIGTERM that have nothing to do after a failure."""
    activity = _Activity(_thread.get_ident(), is_inert)
    if os.environ.get("REGROUP_PROBE_PID") == str(os.getpid()):
        _attach(activity)
    elif sys.argv == ["-c"] and _is_resource_tracker():
        # The tracker frees the ranks' shared memory once they are gone, so a SIGKILL for their group must miss it.
        os.setpgid(0, 0)
    else:
        # A wrapper's child becomes the rank when it loads torch, or calls the API.
        for name in (SIGNAL_HANDLING, "regroup._api", "regroup._checkpoint", "regroup._stop"):
            on_load(name, lambda _: _attach(activity))


def _is_resource_tracker() -> bool:
    try:
        with open("/proc/self/cmdline", "rb") as command:
            return b".resource_tracker import main" in command.read() and os.getpgrp() != os.getpid()
    except OSError:
        return False


def _attach(activity: _Activity) -> None:
    global _attached_link
    link = _probe.link()
    if link is None or link is _attached_link:
        return
    _attached_link = link
    link.on("ActivityRequest", lambda _: link.send("Activity", **activity.look()))
    atexit.register(_LastExitHandler(link).run)


def _stack_of(frame: FrameType | None) -> Stack:
    return [(each.f_code, each.f_lasti) for each in _stacks.frames_of(frame)]


def _is_in(frame: FrameType, *paths: str) -> bool:
    return any(each.f_code.co_filename.endswith(paths) for each in _stacks.frames_of(frame))


def _waits_for_work(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(("/threading.py", "/selectors.py", "/futures/thread.py"))


def _waits_for_batch(frame: FrameType) -> bool:
    """Whether the thread waits for a loader's batch. A signal handler that has interrupted that wait does not."""
    waits = ("/threading.py", "/selectors.py", "/queue.py", "/queues.py", "/multiprocessing/connection.py")
    callers = (each.f_code.co_filename for each in _stacks.frames_of(frame))
    return next((path for path in callers if not path.endswith(waits)), "").endswith("/utils/data/dataloader.py")


def _is_joining_for_ever(main: FrameType, others: dict[int, FrameType]) -> bool:
    """Whether the script is over, and Python waits for threads that wait without limit, while no thread works."""
    outermost = _stacks.frames_of(main)[-1].f_code
    if outermost.co_name != "_shutdown" or not all(map(_waits_for_work, (main, *others.values()))):
        return False
    threads = sys.modules["threading"]._active.copy()
    awaited = [frame for ident, frame in others.items() if ident in threads and not threads[ident].daemon]
    return bool(awaited) and all(
        each.f_code.co_name == "wait" and each.f_locals.get("timeout", 0) is None for each in awaited
    )


class _Activity:
    """Tells whether the rank is working, by comparing its stacks with the first ones, taken just before SIGTERM."""

    def __init__(self, main: int, is_inert: Callable[[object], bool]) -> None:
        self._main = main
        self._is_inert = is_inert
        self._first: dict[int, Stack] | None = None
        self._last: Stack = []

    def look(self) -> dict[str, object]:
        handler = _signal.getsignal(_signal.SIGTERM)
        # asyncio's handlers cannot be followed: the loop's stack looks unchanged whenever one awaits something.
        visible = callable(handler) and getattr(handler, "__module__", None) != "asyncio.unix_events"
        kind = "inert" if self._is_inert(handler) else "python" if visible else "native"
        state = self._state()
        return {"handler": kind, "state": state, "moved": self._last != (self._first or {}).get(self._main)}

    def _state(self) -> str:
        frames = _stacks.current_frames()
        stacks = {thread: _stack_of(frame) for thread, frame in frames.items()}
        if self._first is None:
            self._first = stacks
        moved = {thread for thread, stack in stacks.items() if stack != self._first.get(thread)}
        main = frames.pop(self._main, None)
        last, self._last = self._last, _stack_of(main)
        if main is None or _is_in(main, "/subprocess.py"):
            return "working"
        if any(thread in moved and not _waits_for_work(frame) for thread, frame in frames.items()):
            return "working"
        if _is_joining_for_ever(main, frames):
            return "joining"
        kind = classify(main)[0]
        if kind in ("call", "init", "handle"):
            return "waiting"
        if kind == "idle" and _waits_for_batch(main):
            return "loading"
        if self._main not in moved:
            return "unmoved"
        return "paused" if kind != "idle" and last == self._last else "working"


def _subclasses(kind: type) -> list[type]:
    return [kind, *(each for child in type.__subclasses__(kind) for each in _subclasses(child))]


class _LastExitHandler:
    """Flushes files after all exit handlers, in `__del__`: Python releases the handlers only once all have run."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._files: list[Any] | None = None
        self._status: int | None = None

    def run(self) -> None:
        if self._link.closed:
            return
        # With torch loaded, the rest of the shutdown takes seconds. A failed rank skips it, if its status is known.
        self._status = _exit_status.failure if self._link.ended is None else None
        if "torch" in sys.modules and isinstance(_uncaught.find(), Exception):
            self._status = 1
        if self._status is not None or self._link.ended is not None or hasattr(sys, "last_value"):
            archives = (getattr(sys.modules.get(module), name, None) for module, name in _ARCHIVES)
            kinds = (_io._IOBase, *filter(None, archives))
            # `isinstance` would run the code of proxies, and of abstract classes.
            wanted = {id(each) for kind in kinds for each in _subclasses(kind)}
            self._files = [each for each in gc.get_objects() if id(type(each)) in wanted]

    def __del__(self) -> None:
        if self._files is None:
            return
        # Python's shutdown would flush these too, but only after seconds of freeing objects, and may be cut short.
        streams = [file for file in self._files if isinstance(file, _io._IOBase)]
        packed = [file for file in streams if type(file).__module__ in ("gzip", "bz2", "lzma")]
        archives = [file for file in self._files if not isinstance(file, _io._IOBase)]
        for action, files in (("flush", streams), ("close", archives + packed), ("flush", streams)):
            for file in files:
                try:
                    if action == "close" or file.writable():
                        getattr(file, action)()
                except Exception:
                    pass
        self._link.send("Finalizing")
        self._link.flush(2)
        if self._status is not None:
            _exit(self._status)
