"""Keeps imports in the background from slowing a job that is training, and from holding up one that restarts."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import procfs

#: On a machine with no idle core, imports take this share of one. A lower priority would do the same, but the ranks
#: would inherit that, and only root may undo it.
_BUSY_SHARE = 0.25
_SLICE = 0.02
#: While the ranks have imported within this many seconds they are not training, and the template keeps up with them.
_IN_STEP = 1


class Pace:
    def __init__(self, log_path: str, rest: Callable[[float], object]) -> None:
        """`rest` waits for at most so many seconds, and not at all if a restart is under way."""
        self._log_path = log_path
        self._rest = rest
        self._worked_to = time.process_time()
        self._rested = 0.0

    def now(self) -> float:
        """A clock that stands still during rests."""
        return time.monotonic() - self._rested

    def keep(self) -> None:
        """Call it often."""
        worked = time.process_time() - self._worked_to
        if worked >= _SLICE:
            began = time.monotonic()
            starting = time.time() - os.stat(self._log_path).st_mtime < _IN_STEP
            self._rest(0 if starting or procfs.has_idle_core() else min(worked * (1 / _BUSY_SHARE - 1), 1))
            self._rested += time.monotonic() - began
            self._worked_to = time.process_time()


@contextmanager
def interrupted_by(look: Callable[[], None]) -> Iterator[None]:
    """Calls `look` many times a second, even in an import that sleeps."""

    def handler(*_: object) -> None:
        look()

    previous = signal.signal(signal.SIGALRM, handler)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is handler:
            signal.signal(signal.SIGALRM, previous)
