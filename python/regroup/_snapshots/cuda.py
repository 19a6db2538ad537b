"""
Copies from CUDA devices into a buffer, beside the training. UNTRIED: it follows PyTorch's own stager
(`torch.distributed.checkpoint.staging`, `torch.cuda._pin_memory_utils`), and has not run on a GPU.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

from .buffers import Buffer, Placed, on_device

#: cudaHostRegisterPortable: every context counts the memory as pinned.
_PORTABLE = 1


class Pinned:
    """A buffer's memory as a pinned tensor. A copy into memory that is not pinned would not run beside the kernels."""

    def __init__(self, buffer: Buffer, size: int) -> None:
        self._torch = torch = sys.modules["torch"]
        self.size = size
        # A page that cannot be had is an error here, and would be SIGBUS later.
        os.posix_fallocate(buffer.fd, 0, size)
        mapping = mmap.mmap(buffer.fd, size)
        # A loader's workers have no use for it.
        mapping.madvise(mmap.MADV_DONTFORK)
        self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        self._streams: dict[Any, Any] = {}
        status = int(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), size, _PORTABLE))
        if status != 0:
            raise OSError(f"cudaHostRegister failed with error {status} for {size} bytes")

    def release(self) -> None:
        self._torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())

    def _enqueue(self, placed: Sequence[Placed], device: Any) -> None:
        for offset, segment in placed:
            if segment.tensor.device == device:
                self._bytes[offset : offset + segment.size].copy_(on_device(segment), non_blocking=True)

    def copy(self, at_once: Sequence[Placed], beside: Sequence[Placed]) -> list[Any]:
        """Gives the events that end the copies. No later kernel overtakes those `at_once`."""
        cuda = self._torch.cuda
        events = []
        for device in {segment.tensor.device for _, segment in (*at_once, *beside)}:
            self._enqueue(at_once, device)
            if device not in self._streams:
                self._streams[device] = cuda.Stream(device)
            side = self._streams[device]
            side.wait_stream(cuda.current_stream(device))
            with cuda.stream(side):
                self._enqueue(beside, device)
            events.append(side.record_event(cuda.Event(blocking=True)))
        return events
