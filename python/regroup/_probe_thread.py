"""
The probe's thread: it sends a rank's heartbeats and positions, answers the supervisor and reports uncaught exceptions.

It imports nothing while the script runs: an import would race with the script's own, and with its forks.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import _imports, _stacks, _torch, _uncaught
from ._causes import Causes
from ._link import Link
from ._position import Tracker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ._wire import Message

#: Seconds between samples, and between samples of a rank whose first collective is expected.
TICK = 0.1
_EAGER_TICK = 0.02


class ProbeThread:
    def __init__(self, main: int) -> None:
        env = os.environ
        if "REGROUP_STACK_FILE" in env:
            _stacks.dump_into(env["REGROUP_STACK_FILE"])
        self.link = Link(env["REGROUP_SOCKET"], int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["REGROUP_ATTEMPT"]))
        self._main = main
        #: False in a fork of the rank, and if the thread could not start. The hooks then do nothing.
        self._active = False
        self._heartbeat = float("inf")
        self._beat_at = self._read_at = time.monotonic()
        self._eager_until = 0.0
        self._tracker: Tracker | None = None
        self._tracking = _thread.RLock()
        self._can_track = True
        self._wait_reported = False
        self._raised = self._warned = self._hooked = self._listening = self._closed_reported = False
        self._causes = Causes(self.link, main, self._count_collectives)
        self.link.on("Welcome", self._welcome)
        self.link.on("StackRequest", self._send_stack)
        _imports.around_load("torch", lambda done: self.link.send("Loading", done=done))
        atexit.register(self._at_exit)

    def start(self, spawn: Callable[[Callable[[], None]], None]) -> None:
        spawn(self._run)
        self._active = True

    def disown(self) -> None:
        """Called in a fork of the rank, which must leave the link to its parent."""
        self._active = False
        self.link.close("this process is a fork of the rank")

    def raised(self, error: BaseException) -> None:
        if not self._raised:
            self._track(self._send_position)
            self._causes.report_dead_children()
            described = _uncaught.describe(error)
            # Either thread may get here, and the main one must not exit while the other is still formatting.
            if not self._raised:
                self._raised = True
                self.link.send("Raised", pid=os.getpid(), **described)
        self.link.flush(2)

    def _welcome(self, message: Message) -> None:
        if message["heartbeat"] is not None:
            self._heartbeat = message["heartbeat"] / 1000

    def _send_stack(self, _: Message) -> None:
        self._track(self._send_full_position)
        self.link.send("Stack", text=self._causes.stack())

    def _count_collectives(self) -> int:
        counts: list[int] = []
        self._track(lambda tracker: counts.extend(tracker.torch.counts().values()))
        return sum(counts)

    def _on_torch_error(self) -> None:
        """Reports a failed call of torch, on the thread that made it: the script may catch it and exit in silence."""
        error = sys.exc_info()[1]
        if error is not None and self._active:
            self._track(lambda tracker: self._send_position(tracker, handling=_uncaught.describe(error)))
            self.link.flush(0.5)

    def _degrade(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            self.link.send("Degraded", reason=reason[:500])

    def _track(self, action: Callable[[Tracker], None]) -> None:
        """Runs `action` once torch is loaded. An error in reading torch turns off only the diagnosis of hangs."""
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
            # No collective will be seen now, and until `Ready` a failure would be blamed on a warm start.
            self.link.ready()
        finally:
            self._tracking.release()

    def _sample(self, tracker: Tracker, thorough: bool) -> None:
        tracker.sample(thorough or not tracker.reached)
        if tracker.reached:
            self.link.ready()

    def _send_full_position(self, tracker: Tracker) -> None:
        """Reading NCCL's recorder may hold the GIL while the rank waits, so a position without it is sent first."""
        self._sample(tracker, True)
        device = tracker.has_device_recorder()
        if device:
            self._send_position(tracker, full=True, reading=True)
        self._send_position(tracker, full=True, device=device)

    def _send_position(
        self, tracker: Tracker, full: bool = False, exiting: bool = False, device: bool = False, **more: object
    ) -> None:
        self._sample(tracker, True)
        fields = tracker.position(full, exiting, device)
        self._closed_reported = tracker.closed
        self._wait_reported = full and tracker.waiting and not tracker.changed
        # A position replaces the last, so each one after the groups are closed repeats the exception behind that.
        error = _uncaught.being_handled(self._main) if full or fields.get("phase") == "closed" else None
        if error is not None:
            fields["handling"] = _uncaught.describe(error)
        self._beat_at = time.monotonic()
        self.link.offer("Position", **{**fields, **more})

    def _update_position(self, tracker: Tracker, due: bool) -> None:
        now = time.monotonic()
        interval = min(self._heartbeat, 1)
        thorough = due or now - self._read_at >= interval
        if thorough:
            self._read_at = now
        self._sample(tracker, thorough)
        if tracker.changed and (due or self._wait_reported or tracker.closed != self._closed_reported):
            self._send_position(tracker)
        elif tracker.waiting and tracker.still >= max(interval, 2 * TICK) and not self._wait_reported:
            self._send_position(tracker, full=True)

    def _hook_exit(self) -> None:
        """Reports early at exit: the last handler registered runs first, and `threading`'s run before any join."""
        self._hooked = True
        atexit.register(self._report_uncaught)
        try:
            sys.modules["threading"]._register_atexit(self._report_uncaught)
        except (KeyError, AttributeError, RuntimeError):
            pass

    def _report_uncaught(self) -> None:
        error = _uncaught.find() if self._active else None
        if error is not None:
            try:
                self.raised(error)
            except Exception:
                # The supervisor still has the exit code and the output.
                pass

    def _at_exit(self) -> None:
        def send_last_position(tracker: Tracker) -> None:
            self._send_position(tracker, exiting=True)
            self._can_track = False

        if self._active:
            self._report_uncaught()
            # Python is about to end the probe's thread wherever it is, which aborts the process if that is in torch.
            self._track(send_last_position)
            self._can_track = False
            self._causes.report_dead_children()
            self.link.send("Exiting")
            self.link.flush(2)

    def _tick(self) -> None:
        self._listening = self._listening or _torch.on_error(self._on_torch_error)
        tracker = self._tracker
        eager = tracker is not None and not tracker.reached and time.monotonic() < self._eager_until
        self.link.pump(min(self._heartbeat - time.monotonic() % self._heartbeat, _EAGER_TICK if eager else TICK))
        due = self._is_due()
        self._track(lambda tracker: self._update_position(tracker, due))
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
        """Whether a heartbeat is due. A machine's ranks send theirs together, so that the supervisor wakes once."""
        return time.monotonic() // self._heartbeat > self._beat_at // self._heartbeat

    def _run(self) -> None:
        while not self.link.closed:
            try:
                self._tick()
            except Exception as error:
                self._degrade(f"the probe met an error ({error!r})")
                time.sleep(TICK)
