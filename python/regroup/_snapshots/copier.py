"""Copies a snapshot into memory while the next step runs, and keeps the optimizer from tearing it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._probe import spawn
from . import buffers, tensors
from .buffers import Buffer, Placed
from .cuda import Pinned
from .image import Image, size_of
from .replicas import is_stock
from .tensors import Extent, Extents

#: Gets the fields of `SnapshotTaken` that only the copy knows.
Done = Callable[[dict[str, object]], None]


def _mark(tensor: Any, extent: Extent) -> object:
    """It changes when the tensor is written. Writes through `.data`, and fused kernels, leave the version alone."""
    if tensor.data_ptr() != extent.address:
        return None
    return (0 if tensor.is_inference() else tensor._version), extent.sample()


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


class Copier:
    """
    An optimizer's step waits for the copy. Whatever else is seen to write to a tensor between the start of a step and
    that moment spoils at most one snapshot, which is thrown away: from then on, that tensor is copied before the step.
    """

    def __init__(self) -> None:
        #: Whether an optimizer has stepped since this was last cleared.
        self.stepped = False
        #: Whether any has been seen to step.
        self.has_fence = False
        self.extents = Extents()
        self._unsafe: set[int] = set()
        self._marks: list[tuple[Any, Extent, object]] = []
        self._pid = os.getpid()
        #: It is held while a copy runs.
        self._copying = threading.Lock()
        self._waiting_since: float | None = None
        self._holding: dict[Buffer, int] = {}
        self._pinned: dict[Buffer, Pinned] = {}
        register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_pre_hook", None)
        self._hook = None if register is None else register(self._before_optimizer)

    def _before_optimizer(self, optimizer: object, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self.stepped = self.has_fence = True
        closure = options.get("closure")
        if closure is None or not self._marks or not is_stock(optimizer):
            return self.wait()

        # Lightning runs the whole step in the closure, and torch's own optimizers write nothing until that returns.
        def closure_then_wait() -> Any:
            loss = closure()
            self.wait()
            return loss

        return args, {**options, "closure": closure_then_wait}

    def _watch(self, tensor: Any, extent: Extent) -> None:
        self._marks.append((tensor, extent, _mark(tensor, extent)))

    def learn(self, trained: Mapping[int, Any]) -> None:
        """Watches a step in which nothing is copied."""
        for address, each in trained.items():
            # FSDP frees the memory behind some parameters.
            if tensors.size_of(each) >= tensors.LARGE and each.untyped_storage().nbytes():
                tensor, extent = self.extents.of(each)
                if extent.address == address:
                    self._watch(tensor, extent)

    def _written(self) -> set[int]:
        return {extent.address for tensor, extent, mark in self._marks if _mark(tensor, extent) != mark}

    def wait(self) -> None:
        """Returns once no copy runs."""
        if self._copying.locked() and os.getpid() == self._pid:
            self._waiting_since = time.perf_counter()
            with self._copying:
                pass
        if self._marks:
            self._unsafe |= self._written()
            self._marks = []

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

    def start(
        self, image: Image, trained: Collection[int], plan: Mapping[str, Any], began_at: float, done: Done
    ) -> None:
        """Copies the own part and then the slice into a free buffer. Only large `trained` tensors may wait."""
        free = [buffer for buffer, held in self._holding.items() if held not in plan["kept"]]
        buffer = free[0] if free else Buffer(plan.get("spare"))
        self._holding[buffer] = plan["serial"]
        segments = [*image.own, *image.shared]
        # By whether they are on a device, and whether they may wait.
        groups: dict[tuple[bool, bool], list[Placed]] = {(a, b): [] for a in (False, True) for b in (False, True)}
        for placed in buffers.place(segments):
            _, memory, tensor, extent, _ = placed[1]
            may_wait = False
            if self.has_fence and extent and extent.size >= tensors.LARGE and extent.address in trained:
                may_wait = extent.address not in self._unsafe
                if may_wait:
                    self._watch(tensor, extent)
            groups[memory is None, may_wait].append(placed)
        on_device = groups[True, False], groups[True, True]
        events = self._pin(buffer, size_of(segments)).copy(*on_device) if any(on_device) else []
        buffers.write(buffer.fd, groups[False, False])
        descriptor = buffer.descriptor()
        stall = time.perf_counter() - began_at

        def finish() -> None:
            fields: dict[str, object] = {"descriptor": descriptor, "torn": True}
            began = _clocks()
            try:
                buffers.write(buffer.fd, groups[False, True])
                wall, own, process = (now - then for now, then in zip(_clocks(), began))
                # A device that has failed says so to the script as well.
                for event in events:
                    event.synchronize()
                fields["torn"] = bool(self._written())
                waited = 0 if self._waiting_since is None else time.perf_counter() - self._waiting_since
                # While this thread had to share a core and the rank had other work, it took that core from the work.
                if free:
                    fields["cost"] = 1000 * (stall + waited + max(0, min(own, wall - own, process - own)))
            except (OSError, RuntimeError) as error:
                # The memory of a tensor that was replaced may be gone.
                if not self._written():
                    fields["failure"] = str(error)
            finally:
                done(fields)
                self._copying.release()

        self._waiting_since = None
        self._copying.acquire()
        if self._marks or events:
            spawn(finish)
        else:
            finish()
