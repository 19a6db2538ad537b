"""
Turns on torch's flight recorder where the user has not sized it. It is on by default in torch 2.13, and off in 2.10.

torch reads the size once, for the first group. So it is decided then, after anything that the script sets.
"""

from __future__ import annotations

import os
import posix

from .._imports import on_load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

#: The variables that size the recorder. The first overrides the second, so it is set only if neither is.
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def adapt() -> None:
    on_load("torch.distributed.distributed_c10d", _size_before_first_group)


def _size_before_first_group(c10d: ModuleType) -> None:
    """Hooks the function that names a group: it runs just before the group is made, and so shows in no traceback."""
    names = vars(c10d)
    name_group = names.get("_process_group_name")
    if name_group is None:
        return

    def size_and_name(*args: Any, **options: Any) -> Any:
        names["_process_group_name"] = name_group
        if not any(name in os.environ for name in _SIZES):
            # Only torch's C++ sees this: `os.environ` stays as the script left it.
            posix.putenv(_SIZES[0], "2000")
        return name_group(*args, **options)

    names["_process_group_name"] = size_and_name
