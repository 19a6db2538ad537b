"""Tracks where a rank is in its collectives, by sampling its stack and torch's counters. It hooks nothing."""

from __future__ import annotations

import sys
import time

from . import _frames, _recorder, _stacks
from ._torch import Torch, transfer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from ._recorder import Status
    from ._torch import Pending
    from ._wire import Message

#: A longer gap between two samples means that the process did not run, and is not counted as waiting.
_MAX_GAP = 0.35
#: A rank with a device may be waiting for it once it has been at one instruction for this many seconds.
_DEVICE_WAIT_AFTER = 0.5
#: A `backward()` that has used no processor for this many seconds is waiting for its gradients.
_BACKWARD_WAIT_AFTER = 0.15
_MAX_THREADS = 4


def _listed(counts: dict[str, int]) -> list[Message]:
    return [{"group": group, "count": count} for group, count in counts.items()]


class Tracker:
    def __init__(self, torch: Torch, main: int) -> None:
        self.torch = torch
        #: The rank has reached a collective.
        self.reached = False
        #: There is something that the supervisor has not been told.
        self.changed = False
        #: At the last sample the rank was waiting for others, or may have been.
        self.waiting = False
        #: Seconds since the rank last entered or left an operation.
        self.still = 0.0
        #: The rank has destroyed its groups.
        self.closed = False
        self._main = main
        self._sampled_at = time.monotonic()
        self._counts: dict[str, int] = {}
        self._backends: set[str] = set()
        self._status: dict[str, Status] = {}
        #: The instruction at which the rank surely waits, and the one at which it may be waiting.
        self._sure_wait: object = None
        self._possible_wait: object = None
        self._at_instruction_for = 0.0
        #: NCCL's recorder has confirmed the possible wait.
        self._confirmed = False
        #: The processor time of the main thread, and for how many seconds that has not grown.
        self._cpu_time = self._cpu_idle_for = 0.0
        #: The script has made a process group that is not the job's, so its counts say nothing of the job.
        self._has_own_world = False
        self._samples = self._waited = 0

    def sample(self, thorough: bool) -> None:
        """Takes one sample. Reading torch's counters gives up the GIL, so a busy rank has that only if `thorough`."""
        now = time.monotonic()
        gap, self._sampled_at = min(now - self._sampled_at, _MAX_GAP), now
        self.still += gap
        self._at_instruction_for += gap
        before = (self._sure_wait, self._counts, self._status, self.closed)
        kind, frame, _ = self._find()
        thorough = thorough or self.torch.is_closed() != self.closed
        if thorough or self.waiting or kind not in ("idle", "other") or "nccl" in self._status:
            self._read()
        waits = self._is_waiting(kind)
        if kind == "inside" and self._backends == {"gloo"} and not self._status and sys.platform == "linux":
            cpu_time = time.clock_gettime(time.pthread_getcpuclockid(self._main))
            self._cpu_time, self._cpu_idle_for = cpu_time, self._cpu_idle_for + gap if cpu_time == self._cpu_time else 0
        else:
            self._cpu_idle_for = 0
        # A device runs ahead of Python, which then blocks wherever it first needs a result.
        may_wait = waits or "nccl" in self._backends and kind != "idle"
        instruction = (frame.f_code, frame.f_lasti) if frame is not None and may_wait else None
        self._sure_wait = instruction if waits else None
        self.reached = self.reached or kind == "call"
        self._samples += 1
        self._waited += waits
        new_call = kind == "call" and frame is not None and _frames.mark_if_new(frame)
        moved = new_call or before != (self._sure_wait, self._counts, self._status, self.closed)
        if moved or instruction != self._possible_wait:
            self.changed = self.changed or moved or self.waiting
            self.still = 0 if moved or self._confirmed else self.still
            self._possible_wait, self._at_instruction_for, self._confirmed = instruction, 0, False
        self.waiting = waits or instruction is not None and self._at_instruction_for >= _DEVICE_WAIT_AFTER

    def has_device_recorder(self) -> bool:
        """Whether there is more to learn from NCCL's recorder, at the risk that reading it blocks the whole process."""
        return "nccl" in self._status and not _recorder.has_freed_events(self._status["nccl"])

    def position(self, full: bool, exiting: bool, device: bool = False) -> Message:
        """
        The fields of a `Position`. A full one says what the rank waits for, which may take milliseconds.

        NCCL's recorder is read only with `device`. Otherwise its waits are guessed from the counters.
        """
        fields: Message = {"groups": _listed(self._counts), "samples": self._samples, "waited": self._waited}
        still = self.still
        self.changed = False
        self._samples = self._waited = 0
        if self.closed or exiting:
            fields["phase"] = "closed" if self.closed else "exiting"
            last = {} if self._has_own_world else {"total": self.torch.total(), "transfers": self.torch.transfers()}
            fields.update({name: value for name, value in last.items() if value is not None})
        if full:
            read = {backend: status for backend, status in self._status.items() if device or backend != "nccl"}
            entered, pending = self.torch.recorded(self._counts, read)
            fields["entered"] = _listed(entered)
            waits = self._waits(pending, set(read)) if self.waiting else []
            threads = self._threads({thread for wait, _, thread in pending if wait in waits})
            # The rank may have moved on while that was read.
            self.sample(thorough=True)
            if self.waiting and not self.changed:
                if waits and "nccl" in read and self._sure_wait is None:
                    self._confirmed = True
                    still = min(still, self._at_instruction_for)
                unread = not device and self.has_device_recorder()
                more = {"waits": waits, "threads": threads, "unread": unread}
                fields.update({name: value for name, value in more.items() if value})
        return {**fields, "still": int(still * 1000)}

    def _read(self) -> None:
        counts = self.torch.counts()
        self.closed = self.torch.is_closed()
        self.reached = self.reached or self.closed or any(counts.values())
        self._counts = counts if self.torch.matches_job() else {}
        self._has_own_world = not self._counts if counts else self._has_own_world
        self._backends = self.torch.backends() if self._counts else set()
        self._status = self.torch.status() if self._counts else {}

    def _find(self) -> tuple[str, FrameType | None, FrameType | None]:
        """The kind of wait (see `_frames.classify`), the rank's innermost frame, and the frame with the details."""
        frames = _stacks.current_frames()
        main = frames.get(self._main)
        # Other threads may block for ever by design, as a listener does, so they count only if main joins one.
        for frame in frames.values() if _frames.is_joining(main) else () if main is None else (main,):
            kind, detail = _frames.classify(frame)
            if frame is main and not _frames.is_joining(main) or kind not in ("idle", "other"):
                return kind, frame, detail
        return "idle", None, None

    def _is_busy(self, backend: str) -> bool:
        return _recorder.is_busy(self._status.get(backend, {}))

    def _is_waiting(self, kind: str) -> bool:
        if kind == "init":
            return True
        if not self._counts or kind == "idle":
            return False
        if kind == "other":
            return self._is_busy("nccl")
        return kind != "inside" or not self._status or any(map(self._is_busy, self._status))

    def _waits(self, pending: list[Pending], read: set[str]) -> list[Message]:
        """What the rank waits for. `pending` comes from the recorders of the backends in `read`."""
        kind, frame, detail = self._find()
        if frame is None or detail is None:
            return []
        if kind == "init":
            return self.torch.init_waits(frame, detail)
        on_device = [wait for wait, backend, _ in pending if backend == "nccl"]
        on_host = [wait for wait, backend, _ in pending if backend != "nccl" and kind != "other"]
        if kind == "call":
            # Gloo waits for this call alone, whatever else is pending. A device's stream may wait for any of them.
            group, called = self.torch.call_waits(detail, self._counts)
            return on_device + [wait for wait in on_host if wait.get("group", "").partition("/")[0] == group] or called
        if on_device or on_host:
            return on_device + on_host
        unknown = (self._backends if kind == "inside" else self._backends & {"nccl"}) - read
        # Gloo's counters include sends, so they may show no member behind. Hence a wait with no name is added.
        in_backward = self._cpu_idle_for >= _BACKWARD_WAIT_AFTER and "torch/autograd/" in frame.f_code.co_filename
        unnamed = kind == "handle" or in_backward or "nccl" in unknown and self._is_busy("nccl")
        return self.torch.guessed_waits(self._counts, unknown) + ([transfer("wait", None)] if unnamed else [])

    def _threads(self, callers: set[str | None]) -> list[Message]:
        """The other threads that made the calls which the rank waits in. Without a recorder, any in a collective."""
        frames = _stacks.current_frames()
        frames.pop(self._main, None)
        known = getattr(sys.modules.get("threading"), "_active", {})
        return [
            {
                "name": str(getattr(known.get(ident), "name", ident))[:100],
                "stack": _stacks.format_frames(_stacks.frames_of(frame)),
            }
            for ident, frame in frames.items()
            if (str(ident) in callers if callers else _frames.is_collective(frame))
        ][:_MAX_THREADS]
