"""Follows a rank's place in its process groups, by looking at it from time to time. It hooks nothing."""

from __future__ import annotations

import time

from . import _frames, _stacks
from ._torch import Torch, transfer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from ._wire import Message

#: A longer gap between two looks means that the process did not run, and is not counted as waiting.
_MAX_GAP = 0.35


def _listed(counts: dict[str, int]) -> list[Message]:
    return [{"group": group, "count": count} for group, count in counts.items()]


class Tracker:
    def __init__(self, torch: Torch, main: int) -> None:
        self.torch = torch
        #: The rank has reached a collective.
        self.reached = False
        #: There is something that the supervisor has not been told.
        self.changed = False
        #: The rank was waiting for others at the last look.
        self.waiting = False
        #: Seconds since the rank last entered or left an operation.
        self.still = 0.0
        #: The rank has destroyed its groups.
        self.closed = False
        self._main = main
        self._looked_at = time.monotonic()
        self._counts: dict[str, int] = {}
        self._status: dict[str, dict[str, dict[str, int]]] = {}
        self._place: object = None
        #: The script has made a world of its own, whose counts say nothing of the job's.
        self._apart = False
        self._samples = self._waited = 0

    def look(self, thorough: bool) -> None:
        """torch's counters give up the GIL, so a rank that is computing has them read only when `thorough`."""
        now = time.monotonic()
        self.still += min(now - self._looked_at, _MAX_GAP)
        self._looked_at = now
        before = (self._place, self._counts, self._status, self.closed)
        kind, frame, _ = self._find()
        thorough = thorough or self.torch.is_closed() != self.closed
        if thorough or kind not in ("idle", "other") or self._place is not None or "nccl" in self._status:
            self._read()
        self.waiting = self._is_waiting(kind)
        self._place = (frame.f_code, frame.f_lasti) if frame is not None and self.waiting else None
        self.reached = self.reached or kind == "call"
        self._samples += 1
        self._waited += self.waiting
        if before != (self._place, self._counts, self._status, self.closed):
            self.changed = True
            self.still = 0

    def position(self, full: bool, exiting: bool) -> Message:
        """The fields of a `Position`. A full one says what the rank waits for, which may take milliseconds."""
        fields: Message = {
            "groups": _listed(self._counts),
            "still": int(self.still * 1000),
            "samples": self._samples,
            "waited": self._waited,
        }
        self.changed = False
        self._samples = self._waited = 0
        if self.closed or exiting:
            fields["phase"] = "closed" if self.closed else "exiting"
            total = None if self._apart else self.torch.total()
            if total is not None:
                fields["total"] = total
        if full:
            entered, pending = self.torch.recorded(self._counts) if self._counts else ({}, [])
            fields["entered"] = _listed(entered)
            waits = self._waits(pending) if self.waiting else []
            # The rank may have moved on while that was read.
            self.look(thorough=True)
            if waits and not self.changed:
                fields["waits"] = waits
        return fields

    def _read(self) -> None:
        counts = self.torch.counts()
        self.closed = self.torch.is_closed()
        self.reached = self.reached or self.closed or any(counts.values())
        self._counts = counts if self.torch.is_the_jobs() else {}
        self._apart = not self._counts if counts else self._apart
        self._status = self.torch.status() if self._counts else {}

    def _find(self) -> tuple[str, FrameType | None, FrameType | None]:
        """The kind of place that the rank is in, its innermost frame, and the frame with the details."""
        frames = _stacks.current_frames()
        main = frames.get(self._main)
        # Other threads may block for ever by design, as a listener does, so they count only in the main one's stead.
        for frame in frames.values() if _frames.is_joining(main) else () if main is None else (main,):
            kind, detail = _frames.classify(frame)
            if frame is main and not _frames.is_joining(main) or kind not in ("idle", "other"):
                return kind, frame, detail
        return "idle", None, None

    def _is_waiting(self, kind: str) -> bool:
        if kind == "meeting":
            return True
        if not self._counts or kind == "idle":
            return False
        pending = [
            backend
            for backend, groups in self._status.items()
            if any(int(g["last_enqueued_collective"]) > int(g["last_completed_collective"]) for g in groups.values())
        ]
        if kind == "other":
            # A device runs ahead of Python, which then blocks wherever it first needs a result.
            return "nccl" in pending
        return kind != "inside" or bool(pending) or not self._status

    def _waits(self, pending: list[Message]) -> list[Message]:
        kind, frame, detail = self._find()
        if frame is None or detail is None:
            return []
        if kind == "meeting":
            return self.torch.meeting(frame, detail)
        if kind == "call":
            # Gloo waits for this call alone, whatever else is pending. A device's stream may be held up by any.
            called = self.torch.called(detail, self._counts)
            groups = [wait.get("group") for wait in called]
            own = [w for w in pending if "nccl" in self._status or w.get("group", "").partition("/")[0] in groups]
            return own or called
        if pending:
            return pending
        if kind == "handle":
            return [transfer("wait", None)]
        return [] if self._status or self.torch.records_gloo() else self.torch.guessed(self._counts)
