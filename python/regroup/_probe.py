"""
The thread that speaks for a rank: it gives signs of life, answers the supervisor and reports an uncaught exception.

It imports nothing once the script runs: an import would race with the script's own, and with its forks.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
import time

from . import _stacks, _uncaught
from ._link import Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._wire import Message

#: Names the process that speaks for the rank, so that its children do not.
_OWNER = "REGROUP_PROBE_PID"
_TICK = 0.1
_EAGER_TICK = 0.02

_current: _Probe | None = None


def start() -> None:
    """Makes this process the rank that its environment names. Call it on the main thread. It never raises."""
    global _current
    if _current is not None or not os.environ.get("REGROUP_SOCKET"):
        return
    if os.environ.setdefault(_OWNER, str(os.getpid())) != str(os.getpid()):
        return
    try:
        _current = _Probe()
    except Exception as error:
        os.write(2, f"regroup: the probe did not start ({error!r}); the script runs on without it\n".encode())


def link() -> Link | None:
    """The link to the supervisor. There is none outside the launcher, or in a child of the rank."""
    return None if _current is None else _current.link


def raised(error: BaseException) -> None:
    """For code that runs the script itself: this exception has been printed, and is ending the process."""
    if _current is not None:
        _current.raised(error)


def _leave_to_parent() -> None:
    global _current
    if _current is not None:
        _current.link.close("this process is a fork of the rank")
        _current = None


class _Probe:
    def __init__(self) -> None:
        env = os.environ
        if "REGROUP_STACK_FILE" in env:
            _stacks.dump_into(env["REGROUP_STACK_FILE"])
        self.link = Link(env["REGROUP_SOCKET"], int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["REGROUP_ATTEMPT"]))
        self._main = _thread.get_ident()
        self._heartbeat: float | None = None
        self._raised = False
        self.link.on("Welcome", self._welcome)
        self.link.on("StackRequest", lambda _: self.link.send("Stack", text=_stacks.describe(self._main)))
        os.register_at_fork(after_in_child=_leave_to_parent)
        atexit.register(self._exiting)
        # The thread inherits this mask, so the script's signals still go where they would have gone.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def raised(self, error: BaseException) -> None:
        if not self._raised:
            self._raised = True
            self._look()
            self.link.send("Raised", pid=os.getpid(), **_uncaught.describe(error))
            self.link.flush(2)

    def _welcome(self, message: Message) -> None:
        self._heartbeat = None if message["heartbeat"] is None else message["heartbeat"] / 1000

    def _look(self) -> None:
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        try:
            if c10d and any(group._get_sequence_number_for_group() for group in list(c10d._world.pg_map)):
                self.link.ready()
        except AttributeError:
            pass

    def _exiting(self) -> None:
        if _current is self:
            error = _uncaught.find()
            if error is not None:
                self.raised(error)
            self._look()
            self.link.flush(2)

    def _run(self) -> None:
        beat = time.monotonic()
        while not self.link.closed:
            self.link.pump(_EAGER_TICK if not self.link._ready and "torch" in sys.modules else _TICK)
            self._look()
            if self._heartbeat is not None and time.monotonic() - beat >= self._heartbeat:
                beat = time.monotonic()
                self.link.offer("Alive")
