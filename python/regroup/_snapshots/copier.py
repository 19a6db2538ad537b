"""Copies a snapshot into memory while the next step runs, and keeps the optimizer from tearing it."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from . import buffers, tensors
from .buffers import Buffer, Placed
from .cuda import Pinned
from .image import Image, Segment, size_of
from .replicas import is_stock

#: Gets the fields of `SnapshotTaken` that only the copy knows.
Done = Callable[[dict[str, object]], None]


def _mark(tensor: Any) -> tuple[int, bytes]:
    """It changes when the tensor is written. Writes through `.data`, and fused kernels, leave the version alone."""
    return (0 if tensor.is_inference() else tensor._version), tensors.sample(tensor)


class Copier:
    """
    An optimizer's step waits for the copy. Whatever else is seen to write to a tensor between the start of a step and
    that moment spoils at most one snapshot, which is thrown away: from then on, that tensor is copied before the step.
    """

    def __init__(self) -> None:
        #: Whether an optimizer has stepped since this was last cleared.
        self.stepped = False
        self._has_fence = False
        self._unsafe: set[int] = set()
        self._marks: dict[int, tuple[Any, object]] = {}
        self._thread: threading.Thread | None = None
        self._waiting_since: float | None = None
        self._holding: dict[Buffer, int] = {}
        self._pinned: dict[Buffer, Pinned] = {}
        register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_pre_hook", None)
        self._hook = None if register is None else register(self._before_optimizer)

    def _before_optimizer(self, optimizer: object, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self.stepped = self._has_fence = True
        closure = options.get("closure")
        if closure is None or not self._marks or not is_stock(optimizer):
            return self.wait()

        # Lightning runs the whole step in the closure, and torch's own optimizers write nothing until that returns.
        def closure_then_wait() -> Any:
            loss = closure()
            self.wait()
            return loss

        return args, {**options, "closure": closure_then_wait}

    def watch(self, trained: Mapping[int, Any]) -> None:
        self._marks = {at: (each, _mark(each)) for at, each in trained.items() if at not in self._unsafe}

    def _written(self) -> set[int]:
        return {at for at, (each, mark) in self._marks.items() if each.data_ptr() != at or _mark(each) != mark}

    def wait(self) -> None:
        """Returns once no copy runs."""
        thread = self._thread
        if thread is not None:
            self._waiting_since = time.perf_counter()
            thread.join()
            self._thread = None
        if self._marks:
            self._unsafe |= self._written()
            self._marks = {}

    def close(self) -> None:
        self.wait()
        self.release(())
        if self._hook is not None:
            self._hook.remove()

    def release(self, kept: Collection[int]) -> None:
        for buffer in [buffer for buffer, serial in self._holding.items() if serial not in kept]:
            if buffer in self._pinned:
                self._pinned.pop(buffer).release()
            del self._holding[buffer]
            buffer.close()

    def _pin(self, buffer: Buffer, size: int) -> Pinned:
        if buffer in self._pinned and self._pinned[buffer].size < size:
            self._pinned.pop(buffer).release()
        if buffer not in self._pinned:
            # A state's small values vary in size, and pinning is slow.
            self._pinned[buffer] = Pinned(buffer, size + 1024 * 1024)
        return self._pinned[buffer]

    def _can_wait(self, segment: Segment) -> bool:
        return self._has_fence and hasattr(segment.source, "data_ptr") and segment.source.data_ptr() in self._marks

    def start(self, image: Image, serial: int, kept: Collection[int], began_at: float, done: Done) -> None:
        """Copies the own part and then the slice into a free buffer. Call `watch` first."""
        free = [buffer for buffer, held in self._holding.items() if held not in kept]
        buffer = free[0] if free else Buffer()
        self._holding[buffer] = serial
        segments = [*image.own, *image.shared]
        groups: dict[tuple[bool, bool], list[Placed]] = {(a, b): [] for a in (False, True) for b in (False, True)}
        for placed in buffers.place(segments):
            groups[buffers.is_on_device(placed[1]), self._can_wait(placed[1])].append(placed)
        on_device = groups[True, False], groups[True, True]
        events = self._pin(buffer, size_of(segments)).copy(*on_device) if any(on_device) else []
        buffers.write(buffer.fd, groups[False, False])
        copied_later = {segment.source.data_ptr() for _, segment in (*groups[False, True], *groups[True, True])}
        stall = time.perf_counter() - began_at

        def finish() -> None:
            fields: dict[str, object] = {"descriptor": buffer.descriptor()}
            wall, cpu = time.perf_counter(), time.thread_time()
            try:
                buffers.write(buffer.fd, groups[False, True])
                wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
                # A device that has failed says so to the script as well.
                for event in events:
                    event.synchronize()
                fields["torn"] = bool(copied_later) and not copied_later.isdisjoint(self._written())
                waited = 0 if self._waiting_since is None else time.perf_counter() - self._waiting_since
                # For as long as this thread had to share a core, it took that core from the training.
                if free:
                    fields["cost"] = 1000 * (stall + waited + max(0, min(cpu, wall - cpu)))
            except (OSError, RuntimeError) as error:
                fields["failure"] = str(error)
            done(fields)

        self._waiting_since = None
        if not copied_later and not events:
            return finish()
        self._thread = threading.Thread(target=finish, name="regroup.snapshot", daemon=True)
        self._thread.start()
