"""Tensors as raw memory. It needs no NumPy, and imports no torch."""

from __future__ import annotations

import ctypes
import json
import mmap
import sys
from typing import Any

#: Bytes from which a tensor is worth copying in the background.
LARGE = 16 * 1024
_SAMPLE = 32
_HUGE_PAGE = 2 * 1024 * 1024
_MADV_HUGEPAGE = 14


def local(tensor: Any) -> Any:
    """A DTensor's own shard, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: Any) -> bool:
    """Whether its values are simply its memory. Others, such as sparse ones, are left to torch's own pickling."""
    torch = sys.modules["torch"]
    return (
        (type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def _has_no_gaps(tensor: Any) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def memory_of(tensor: Any) -> memoryview:
    """A view of a dense CPU tensor's bytes. It does not keep the tensor alive."""
    size = size_of(tensor)
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B") if size else memoryview(b"")


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's memory, as a tensor of bytes on the same device."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8)


def prefer_huge_pages(tensor: Any) -> None:
    """For a new tensor that is about to be filled. Most of that time would go to page faults."""
    start, end = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE, tensor.data_ptr() + size_of(tensor)
    if end - start >= _HUGE_PAGE:
        length = ctypes.c_size_t((end - start) // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, _MADV_HUGEPAGE)


class Extent:
    """One stretch of the memory of a CPU or a CUDA device, and how a tensor lies in it."""

    def __init__(self, tensor: Any) -> None:
        self.address: int = tensor.data_ptr()
        self.size = size_of(tensor)
        facts = {"dtype": str(tensor.dtype)[6:], "shape": tensor.shape, "stride": tensor.stride()}
        #: The start of its row in a header's table.
        self.row = json.dumps({**facts, "device": tensor.device.type, "size": self.size})[:-1]
        self.memory = None if tensor.is_cuda else memory_of(tensor)
        starts = (0, self.size // 2, max(0, self.size - _SAMPLE))
        self._samples = [] if self.memory is None else [self.memory[at : at + _SAMPLE] for at in starts]

    def sample(self) -> bytes:
        """A few bytes from the start, the middle and the end. Reading a device's would wait for it, so it has none."""
        return b"".join(self._samples)


class Extents:
    """A state has thousands of tensors, and nearly all stay where they are from one snapshot to the next."""

    def __init__(self) -> None:
        self._known: dict[object, Extent] = {}
        self._before: dict[object, Extent] = {}

    def forget_unused(self) -> None:
        self._before, self._known = self._known, {}

    def of(self, tensor: Any) -> tuple[Any, Extent]:
        """Gives a plain tensor with its extent; or a copy, if its values do not fill one."""
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if not (tensor.is_cpu or tensor.is_cuda):
            tensor = tensor.detach().cpu()
        key = (tensor.data_ptr(), tensor.is_cuda, tensor.dtype, tensor.shape, tensor.stride())
        extent = self._known.get(key) or self._before.get(key)
        if extent is None and not (tensor.is_contiguous() or _has_no_gaps(tensor)):
            return self.of(tensor.detach().contiguous())
        self._known[key] = extent = extent or Extent(tensor)
        return tensor, extent
