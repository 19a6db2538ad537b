"""
The thread that speaks for a rank: it gives signs of life, answers the supervisor and reports an uncaught exception.

It imports nothing while the script runs: an import would race with the script's own, and with its forks.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
import time

from . import _children, _stacks, _torch, _uncaught
from ._causes import Causes
from ._link import Link
from ._position import Tracker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ._wire import Message

#: Names the process that speaks for the rank, so that its children do not.
_OWNER = "REGROUP_PROBE_PID"
#: Seconds between looks, and between looks at a rank whose first collective is due.
_TICK = 0.1
_EAGER_TICK = 0.02

_current: _Probe | None = None
#: In a child of a process that may only be a wrapper: this process, and its main thread.
_understudy: tuple[int, int] | None = None
_starting = _thread.allocate_lock()
#: gevent and eventlet put a greenlet in its place, whose blocking calls would stop the whole of a forked child.
_start_thread = _thread.start_new_thread


def start() -> None:
    """Makes this process the rank that its environment names. Call it on the main thread. It never raises."""
    global _understudy
    if _current is not None or not os.environ.get("REGROUP_SOCKET"):
        return
    is_owner = os.environ.setdefault(_OWNER, str(os.getpid())) == str(os.getpid())
    _children.start(_spawn, is_child=not is_owner)
    if is_owner:
        _connect(_thread.get_ident())
    elif not _mentions("self/cmdline", b"from multiprocessing.") and not _owner_has_torch():
        _understudy = (os.getpid(), _thread.get_ident())
        _spawn(_stand_by)


def link() -> Link | None:
    """The link to the supervisor. There is none outside the launcher, or in a child that the rank forked."""
    _take_over()
    return None if _current is None else _current.link


def raised(error: BaseException) -> None:
    """For code that runs the script itself: this exception has been printed, and is ending the process."""
    if _current is not None:
        _current.raised(error)


def _connect(main: int) -> None:
    global _current
    try:
        _current = _Probe(main)
    except Exception as error:
        os.write(2, f"regroup: the probe did not start ({error!r}); the script runs on without it\n".encode())


def _spawn(run: Callable[[], None]) -> None:
    # The thread inherits this mask, so the script's signals still go where they would have gone.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _start_thread(run, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _mentions(proc_file: str, text: bytes) -> bool:
    """True where it cannot be told, which keeps a child from speaking for the rank."""
    try:
        with open(f"/proc/{proc_file}", "rb") as lines:
            return any(text in line for line in lines)
    except OSError:
        return True


def _owner_has_torch() -> bool:
    """Then it is the rank itself and this is its helper, rather than a wrapper such as `conda run` and its script."""
    return _mentions(f"{os.environ.get(_OWNER)}/maps", b"libtorch")


def _stand_by() -> None:
    while _understudy is not None:
        time.sleep(_TICK)
        if _torch.loaded() is not None:
            _take_over()


def _take_over() -> None:
    """A wrapper's child shows itself to be the rank by loading torch, or by calling the API."""
    global _understudy
    if _understudy is not None and _understudy[0] == os.getpid():
        with _starting:
            if _understudy is not None and not _owner_has_torch():
                os.environ[_OWNER] = str(os.getpid())
                _connect(_understudy[1])
            _understudy = None


def _leave_to_parent() -> None:
    global _current
    if _current is not None:
        _current.link.close("this process is a fork of the rank")
        _current = None


class _Probe:
    def __init__(self, main: int) -> None:
        env = os.environ
        if "REGROUP_STACK_FILE" in env:
            _stacks.dump_into(env["REGROUP_STACK_FILE"])
        self.link = Link(env["REGROUP_SOCKET"], int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["REGROUP_ATTEMPT"]))
        self._main = main
        self._heartbeat = float("inf")
        self._beat_at = self._read_at = time.monotonic()
        self._eager_until = 0.0
        self._tracker: Tracker | None = None
        self._tracking = _thread.RLock()
        self._can_track = True
        self._told_of_wait = False
        self._raised = self._warned = self._hooked = self._listening = self._told_closed = False
        self._causes = Causes(self.link, main, self._count_collectives)
        self.link.on("Welcome", self._welcome)
        self.link.on("StackRequest", self._answer)
        os.register_at_fork(after_in_child=_leave_to_parent)
        atexit.register(self._at_exit)
        _spawn(self._run)

    def raised(self, error: BaseException) -> None:
        if not self._raised:
            self._track(self._tell)
            self._causes.ending()
            described = _uncaught.describe(error)
            # Either thread may get here, and the main one must not exit while the other is still formatting.
            if not self._raised:
                self._raised = True
                self.link.send("Raised", pid=os.getpid(), **described)
        self.link.flush(2)

    def _welcome(self, message: Message) -> None:
        if message["heartbeat"] is not None:
            self._heartbeat = message["heartbeat"] / 1000

    def _answer(self, _: Message) -> None:
        self._track(self._tell_all)
        self.link.send("Stack", text=self._causes.stack())

    def _count_collectives(self) -> int:
        counts: list[int] = []
        self._track(lambda tracker: counts.extend(tracker.torch.counts().values()))
        return sum(counts)

    def _thrown(self) -> None:
        """A call of torch has failed on this thread. The script may be about to catch that, and exit without a word."""
        error = sys.exc_info()[1]
        if error is not None and _current is self:
            self._track(lambda tracker: self._tell(tracker, handling=_uncaught.describe(error)))
            self.link.flush(0.5)

    def _degrade(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            self.link.send("Degraded", reason=reason[:500])

    def _track(self, action: Callable[[Tracker], None]) -> None:
        """Whatever goes wrong in reading torch costs the diagnosis alone."""
        if not self._can_track or not self._tracking.acquire(timeout=1):
            return
        try:
            c10d = _torch.loaded() if self._tracker is None else None
            if c10d is not None:
                self._tracker = Tracker(_torch.Torch(c10d, self.link.rank, self.link.world_size), self._main)
                self._eager_until = time.monotonic() + 30
                if self._tracker.torch.lacks_recorder():
                    self._degrade("torch's flight recorder was not found, so collectives are read from stacks alone")
            if self._tracker is not None and self._can_track:
                action(self._tracker)
        except Exception as error:
            self._can_track = False
            self._tracker = None
            self.link.send("Position", groups=[], still=0, samples=0, waited=0)
            self._degrade(f"torch's process groups cannot be read ({error!r}), so their hangs are not diagnosed")
            # Nothing else will say so, and a rank that is never ready would keep a warm start on trial.
            self.link.ready()
        finally:
            self._tracking.release()

    def _look(self, tracker: Tracker, thorough: bool) -> None:
        tracker.look(thorough or not tracker.reached)
        if tracker.reached:
            self.link.ready()

    def _tell_all(self, tracker: Tracker) -> None:
        """NCCL's recorder may keep the GIL for as long as the rank waits, so what is known without it goes first."""
        self._look(tracker, True)
        device = tracker.has_device_recorder()
        if device:
            self._tell(tracker, full=True, reading=True)
        self._tell(tracker, full=True, device=device)

    def _tell(
        self, tracker: Tracker, full: bool = False, exiting: bool = False, device: bool = False, **more: object
    ) -> None:
        self._look(tracker, True)
        fields = tracker.position(full, exiting, device)
        self._told_closed = tracker.closed
        self._told_of_wait = full and tracker.waiting and not tracker.changed
        # Each position replaces the last, so every one of a rank that has closed its groups must say why it did.
        error = _uncaught.being_handled(self._main) if full or fields.get("phase") == "closed" else None
        if error is not None:
            fields["handling"] = _uncaught.describe(error)
        self._beat_at = time.monotonic()
        self.link.offer("Position", **{**fields, **more})

    def _follow(self, tracker: Tracker, due: bool) -> None:
        now = time.monotonic()
        patience = min(self._heartbeat, 1)
        thorough = due or now - self._read_at >= patience
        if thorough:
            self._read_at = now
        self._look(tracker, thorough)
        if tracker.changed and (due or self._told_of_wait or tracker.closed != self._told_closed):
            self._tell(tracker)
        elif tracker.waiting and tracker.still >= max(patience, 2 * _TICK) and not self._told_of_wait:
            self._tell(tracker, full=True)

    def _hook_exit(self) -> None:
        """The last handler registered runs first, and `threading`'s run before threads are joined."""
        self._hooked = True
        atexit.register(self._report_uncaught)
        try:
            sys.modules["threading"]._register_atexit(self._report_uncaught)
        except (KeyError, AttributeError, RuntimeError):
            pass

    def _report_uncaught(self) -> None:
        error = _uncaught.find() if _current is self else None
        if error is not None:
            try:
                self.raised(error)
            except Exception:
                # The supervisor still has the exit code and the output.
                pass

    def _at_exit(self) -> None:
        def last_look(tracker: Tracker) -> None:
            self._tell(tracker, exiting=True)
            self._can_track = False

        if _current is self:
            self._report_uncaught()
            # Python is about to end the probe's thread wherever it is, which aborts the process if that is in torch.
            self._track(last_look)
            self._can_track = False
            self._causes.ending()
            self.link.send("Exiting")
            self.link.flush(2)

    def _tick(self) -> None:
        self._listening = self._listening or _torch.on_error(self._thrown)
        tracker = self._tracker
        eager = tracker is not None and not tracker.reached and time.monotonic() < self._eager_until
        self.link.pump(min(self._heartbeat - time.monotonic() % self._heartbeat, _EAGER_TICK if eager else _TICK))
        due = self._is_due()
        self._track(lambda tracker: self._follow(tracker, due))
        if tracker is not None and tracker.waiting:
            self._eager_until = time.monotonic() + 30
        if tracker is not None and tracker.reached and not self._hooked:
            self._hook_exit()
        if due and self._is_due():
            self._beat_at = time.monotonic()
            self.link.offer("Alive")
        self._causes.tick()
        error = None if self._raised else _uncaught.find()
        if error is not None and _uncaught.is_printed(
            error, _stacks.frames_of(_stacks.current_frames().get(self._main))
        ):
            self.raised(error)

    def _is_due(self) -> bool:
        """A machine's ranks beat at the same instants, so that the supervisor wakes once for them all."""
        return time.monotonic() // self._heartbeat > self._beat_at // self._heartbeat

    def _run(self) -> None:
        while not self.link.closed:
            try:
                self._tick()
            except Exception as error:
                self._degrade(f"the probe met an error ({error!r})")
                time.sleep(_TICK)
