"""A rank's result, for the program that launched the job."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from . import _probe

_MAX_BYTES = 16 * 1024 * 1024
_MAX_DEPTH = 32
#: JSON has no such number, or JavaScript would round it.
_NUMBER = "$regroup/number"


def _plain(value: Any, path: str, depth: int) -> object:
    if depth > _MAX_DEPTH:
        raise ValueError(f"the result is nested more than {_MAX_DEPTH} deep, or holds itself")
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**53 else {_NUMBER: str(int(value))}
    if isinstance(value, float):
        return value if math.isfinite(value) else {_NUMBER: json.dumps(value)}
    if isinstance(value, (list, tuple)):
        return [_plain(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, path, depth)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), path, depth + 1)
    raise TypeError(f"{path} has the type {type(value).__name__}, which has no JSON form")


def result(value: object) -> None:
    """Sets what this rank gives to an Effect program's `launch`, if the attempt succeeds. The last call counts."""
    plain = _plain(value, "the result", 0)
    size = len(json.dumps(plain, separators=(",", ":")))
    if size > _MAX_BYTES:
        raise ValueError(f"the result takes {size} bytes as JSON, and the limit is {_MAX_BYTES}")
    link = _probe.link()
    if link is not None:
        link.send("Result", result=plain)
        link.flush()
