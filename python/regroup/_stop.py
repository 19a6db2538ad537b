"""`should_stop`. Each rank counts its calls, and once a stop is pending the supervisor picks one call for all."""

from __future__ import annotations

import math
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import _probe
from ._loader import shield_loaders

if TYPE_CHECKING:
    from ._link import Link
    from ._wire import Message


class _Watcher:
    def __init__(self, link: Link | None) -> None:
        self._link = link
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._calls = 0
        #: The number of the first call that returns True. While it is None, calls wait for the supervisor's plan.
        self._stop_at: float | None = math.inf if link is None else None
        self._handler: Callable[[int, FrameType | None], None] | None = None
        self._trap_sigterm()
        if link is not None:
            link.on("StopPoll", lambda _: self._report_count(link))
            link.on("StopPlan", self._apply_plan)
            link.on("Teardown", lambda _: self._apply_plan({"call": None}))
            link.ready()
            link.send("WatchStop")

    def call(self) -> bool:
        self._trap_sigterm()
        link = self._link
        with self._changed:
            while self._stop_at is None:
                if link is None or link.ended is not None:
                    return False
                self._changed.wait(1)
            self._calls += 1
            if self._calls == self._stop_at and link is not None:
                link.send("Stopping")
            return self._calls >= self._stop_at

    def _report_count(self, link: Link) -> None:
        with self._changed:
            self._stop_at = None
            link.send("StopCount", calls=self._calls)

    def _apply_plan(self, plan: Message) -> None:
        with self._changed:
            self._stop_at = math.inf if plan["call"] is None else plan["call"]
            self._changed.notify_all()

    def _trap_sigterm(self) -> None:
        """Installs a SIGTERM handler that also calls the script's own. Repeated, as the script may replace it."""
        previous: Any = signal.getsignal(signal.SIGTERM)
        # None is a handler written in C, which could not be called in turn.
        if previous is self._handler or previous is None or threading.current_thread() is not threading.main_thread():
            return

        def handler(number: int, frame: FrameType | None) -> None:
            is_active = os.getpid() == self._pid and (self._link is None or self._link.ended is None)
            if is_active and self._link is not None:
                self._link.send("Signalled", signal="SIGTERM")
            elif is_active:
                self._stop_at = 0
            if callable(previous):
                previous(number, frame)
            elif previous == signal.SIG_DFL and not is_active:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

        self._handler = handler
        signal.signal(signal.SIGTERM, handler)
        if self._link is not None:
            self._link.send("SigtermTrapped", pid=self._pid, fatal=previous == signal.SIG_DFL)

        def restore() -> None:
            if signal.getsignal(signal.SIGTERM) is handler:
                signal.signal(signal.SIGTERM, previous)

        os.register_at_fork(after_in_child=restore)


_watcher: _Watcher | None = None


def should_stop() -> bool:
    """
    Whether to save and exit, because the job is pre-empted or is to grow. The nth call agrees on every rank.

    From the first call on, SIGTERM asks the whole job to stop instead of ending this process.
    """
    global _watcher
    if _watcher is None or _watcher._pid != os.getpid():
        # Under the launcher the adapters have done this already.
        shield_loaders()
        _watcher = _Watcher(_probe.group_link())
    return _watcher.call()
