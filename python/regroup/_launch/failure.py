"""The error of a failed launch. It has its own module because it imports torch, which is slow."""

from __future__ import annotations

import json
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    _Base = Exception
else:
    try:
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError as _Base
    except Exception:
        _Base = Exception


@dataclass(frozen=True)
class Failure:
    """The fields of torch's `ProcessFailure`. Those of a rank on another node are -1."""

    local_rank: int
    pid: int
    exitcode: int
    message: str
    timestamp: int
    error_file: str = "<N/A>"


class ChildFailedError(_Base):
    """A launch failed. Where torch is installed, this is a subclass of torch's error of the same name."""

    __module__ = "regroup"

    def __init__(self, name: str, cause: Mapping[str, Any]) -> None:
        self.name = name
        #: The root cause, with the fields that it has in `result.json`.
        self.cause = cause
        #: The ranks to blame.
        self.ranks: list[int] = list(cause.get("ranks", ()))
        self.traceback: str = cause.get("traceback") or cause.get("lastStack") or ""
        detail = self.traceback or cause.get("lastOutput") or ""
        text = f"{name} failed: {cause['message']}\n\n{detail}".rstrip()
        Exception.__init__(self, text)
        killed = signal.Signals.__members__.get(cause.get("signal") or "")
        status = -killed if killed else cause.get("code") or cause.get("exitCode") or 1
        local = cause.get("processes", {})
        self.failures = {
            rank: Failure(local_rank, pid, status, text, int(time.time()))
            for rank in self.ranks or [-1]
            for local_rank, pid in [local.get(str(rank), (-1, -1))]
        }

    def get_first_failure(self) -> tuple[int, Failure]:
        return next(iter(self.failures.items()))

    def format_msg(self, *_: object, **__: object) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type[ChildFailedError], tuple[str, Mapping[str, Any]]]:
        return type(self), (self.name, self.cause)


def read(name: str, verdict: Path, otherwise: str) -> ChildFailedError:
    """The error for the verdict that the supervisor has left in this file, if it has."""
    return ChildFailedError(
        name, json.loads(verdict.read_text("utf-8")) if verdict.exists() else {"message": otherwise}
    )
