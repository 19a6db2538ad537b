"""Tensors as raw memory. It needs no NumPy, and imports no torch."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

#: Bytes from which a tensor is worth copying in the background.
LARGE = 16 * 1024
_SAMPLE = 32


def local(tensor: Any) -> Any:
    """A DTensor's own shard, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: Any) -> bool:
    """Whether its values are simply its memory. Others, such as sparse ones, are left to torch's own pickling."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def _has_no_gaps(tensor: Any) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def dense(tensor: Any) -> Any:
    """The tensor itself if it fills one stretch of the memory of a CPU or a CUDA device, and else a copy that does."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.device.type not in ("cpu", "cuda"):
        tensor = tensor.detach().cpu()
    return tensor if tensor.is_contiguous() or _has_no_gaps(tensor) else tensor.detach().contiguous()


def size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def memory_of(tensor: Any, start: int, size: int) -> memoryview:
    """A view of a dense CPU tensor's bytes. It does not keep the tensor alive."""
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr() + start)).cast("B")


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's memory, as a tensor of bytes on the same device."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8)


def sample(tensor: Any) -> bytes:
    """A few bytes from the start, the middle and the end. Reading a device's would wait for it, so it gives none."""
    size = size_of(tensor) if tensor.device.type == "cpu" and _has_no_gaps(tensor) else 0
    if size <= 3 * _SAMPLE:
        return ctypes.string_at(tensor.data_ptr(), size) if size else b""
    return b"".join(ctypes.string_at(tensor.data_ptr() + at, _SAMPLE) for at in (0, size // 2, size - _SAMPLE))
