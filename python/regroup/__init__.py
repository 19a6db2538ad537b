"""Regroup's Python API. Scripts run under the launcher without it; outside the launcher it acts as a group of one."""

from __future__ import annotations

# Every rank loads this file before its script, so a name's module is imported only when the name is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api import barrier as barrier
    from ._api import broadcast as broadcast
    from ._api import fail as fail
    from ._api import report as report
    from ._api import section as section
    from ._api import synchronize as synchronize
    from ._checkpoint import Checkpoint as Checkpoint
    from ._checkpoint import checkpoint as checkpoint
    from ._checkpoint import latest_checkpoint as latest_checkpoint
    from ._errors import RegroupError as RegroupError
    from ._launch import launch as launch
    from ._launch.failure import ChildFailedError as ChildFailedError
    from ._result import result as result
    from ._snapshots import load as load
    from ._snapshots import steps as steps
    from ._stop import should_stop as should_stop

__version__ = "0.2.0"

_MODULE_OF = {
    "barrier": "_api",
    "broadcast": "_api",
    "fail": "_api",
    "report": "_api",
    "section": "_api",
    "synchronize": "_api",
    "Checkpoint": "_checkpoint",
    "checkpoint": "_checkpoint",
    "latest_checkpoint": "_checkpoint",
    "RegroupError": "_errors",
    "launch": "_launch",
    "ChildFailedError": "_launch.failure",
    "result": "_result",
    "load": "_snapshots",
    "steps": "_snapshots",
    "should_stop": "_stop",
}

__all__ = list(_MODULE_OF)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'regroup' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_MODULE_OF[name], globals(), None, [name], 1), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
