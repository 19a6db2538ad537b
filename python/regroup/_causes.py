"""Reports causes of failure inside a rank: dead threads and children, handled exceptions, and local waits."""

from __future__ import annotations

import _thread
import sys
import time

from . import _children, _imports, _stacks, _uncaught, _waits
from ._handling import Handling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from ._link import Link
    from ._wire import Message

#: Seconds between checks of what blocks the rank.
_INTERVAL = 0.5
#: The most deaths that are reported, of threads and of children each.
_MAX_DEATHS = 16


class Causes:
    def __init__(self, link: Link, main: int, count_collectives: Callable[[], int]) -> None:
        self._link = link
        self._main = main
        self._handling = Handling(link, main, count_collectives)
        #: For each thread that died, by name: the ids of the objects that it used.
        self._dead: dict[str, set[int]] = {}
        self._blocker: Message | None = None
        self._looked_at = time.monotonic()
        self._children_reported = False
        self._reporting_children = _thread.RLock()
        _imports.on_load("threading", self._hook_threads)

    def tick(self) -> None:
        self._handling.look(report=False)
        if time.monotonic() - self._looked_at >= _INTERVAL:
            self._report_blocker(_stacks.current_frames())

    def stack(self) -> str:
        """The rank's stack, with those of the threads and children that it waits for. Other findings are sent first."""
        self._handling.look(report=True)
        frames = _stacks.current_frames()
        self._report_blocker(frames)
        awaited = _waits.threads(self._main, frames)
        pids = [pid for ident in (self._main, *awaited) if ident in frames for pid in _waits.processes(frames[ident])]
        return _stacks.describe(self._main, awaited, _children.stacks(list(dict.fromkeys(pids))))

    def report_dead_children(self) -> None:
        """Reports the children that died. Call it before the process fails or exits, since one may be the cause."""
        # Both threads may get here, and neither may go on to report the failure before the other has sent these.
        with self._reporting_children:
            if self._children_reported:
                return
            self._children_reported = True
            for death in _children.deaths()[-_MAX_DEATHS:]:
                age = max(int((time.time() - death.pop("at")) * 1000), 0)
                self._link.send("Died", kind="process", age=age, **death)

    def _hook_threads(self, threading: Any) -> None:
        """Hooks the caller of `threading.excepthook`, because scripts and packages replace the hook itself."""
        make = getattr(threading, "_make_invoke_excepthook", None)
        if make is None:
            return

        def make_reporting_hook() -> Callable[[Any], None]:
            invoke = make()

            def report_and_invoke(thread: Any) -> None:
                try:
                    self._died(thread.name)
                except Exception:
                    # Python's own report of the exception matters more.
                    pass
                invoke(thread)

            return report_and_invoke

        threading._make_invoke_excepthook = make_reporting_hook

    def _died(self, name: str) -> None:
        _, error, traceback = sys.exc_info()
        if error is None or isinstance(error, SystemExit) or self._link.closed or len(self._dead) >= _MAX_DEATHS:
            return
        frames = []
        while traceback is not None:
            frames.append(traceback.tb_frame)
            traceback = traceback.tb_next
        self._link.offer("Died", kind="thread", name=name, age=0, exception=_uncaught.describe(error))
        self._dead = {**self._dead, name: _waits.reachable(frames)}

    def _report_blocker(self, frames: dict[int, FrameType]) -> None:
        self._looked_at = time.monotonic()
        blocker = self._find_blocker(frames)
        if blocker != self._blocker:
            self._blocker = blocker
            self._link.send("Held", **({} if blocker is None else {"by": blocker}))

    def _find_blocker(self, frames: dict[int, FrameType]) -> Message | None:
        main = frames.get(self._main)
        locks = {ident: path for ident, frame in frames.items() if (path := _waits.lock_file(frame))}
        for ident in (self._main, *_waits.threads(self._main, frames)) if locks else ():
            if ident in locks:
                return {"_tag": "LockFile", "path": locks[ident]}
        if _waits.is_exiting(main):
            return {"_tag": "Exit"}
        waited = set(map(id, _waits.objects(main))) if self._dead else set()
        name = next((name for name, used in self._dead.items() if used & waited), None)
        return None if name is None else {"_tag": "DeadThread", "name": name}
