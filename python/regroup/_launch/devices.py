"""Refuses to launch from a process that has a device open, since a fork could not use that device."""

from __future__ import annotations

import io
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .._warm import procfs, recorder

#: These open a device as they are imported.
_OPENERS = ("bitsandbytes", "pycuda.autoinit")
_NOT_ACCELERATORS = re.compile(r"/dev/(null|u?random|tty|pts/|ptmx|console|fuse|video|snd/|input/)")
#: Counting GPUs through NVML opens these, and is safe. CUDA itself opens /dev/nvidia-uvm as well.
_NVML = re.compile(r"/dev/nvidia(ctl|\d+|-caps/.*)$")


def refuse_if_open() -> None:
    for name in _OPENERS:
        if name in sys.modules:
            _refuse(f"{name} is already imported, and it opens a device", f"`import {name}`")
    torch = sys.modules.get("torch")
    for name in ("cuda", "npu", "xpu"):
        backend = vars(torch).get(name) if torch else None
        if backend is not None and backend.is_initialized():
            _refuse(f"torch.{name} is already initialized", f"whatever uses torch.{name}, or the import that does,")
    for descriptor, path in procfs.descriptors().items():
        if descriptor > 2 and _is_device(descriptor) and not (_NOT_ACCELERATORS.match(path) or _NVML.match(path)):
            opener = _opener(descriptor, path)
            _refuse(
                f"the device {path} is already open", f"`import {opener}`" if opener else "the import that opens it"
            )
    state = sys.modules.get("accelerate.state")
    if state is not None and state.AcceleratorState._shared_state:
        _refuse("an Accelerator already exists", "`Accelerator()`")
    distributed = sys.modules.get("torch.distributed.distributed_c10d")
    if distributed is not None and distributed.is_initialized():
        _refuse("a process group already exists", "`init_process_group`")


def _refuse(problem: str, culprit: str) -> NoReturn:
    raise RuntimeError(
        f"regroup.launch cannot fork this process: {problem}. "
        f"Move {culprit} into the function that you launch, and restart the notebook's kernel or the script."
    )


def _is_device(descriptor: int) -> bool:
    with suppress(OSError):
        return stat.S_ISCHR(os.fstat(descriptor).st_mode)
    return False


def _opener(descriptor: int, path: str) -> str | None:
    """The package that holds the device as a file object, else the last imported whose source names it."""
    candidates = []
    for name, module in reversed(list(sys.modules.items())):
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        standard = isinstance(file, str) and recorder.is_installed(file) and not recorder.is_package(file)
        if (
            isinstance(file, str)
            and not standard
            and name.partition(".")[0] not in ("regroup", "__main__", "__mp_main__")
        ):
            candidates.append((name.partition(".")[0], file, list(names.values())))
    for package, _, values in candidates:
        for value in values:
            with suppress(OSError, ValueError):
                if issubclass(type(value), io.IOBase) and value.fileno() == descriptor:
                    return package
    for package, file, _ in candidates:
        with suppress(OSError):
            if file.endswith(".py") and os.fsencode(path) in Path(file).read_bytes():
                return package
    return None
