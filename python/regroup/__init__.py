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
    from ._errors import RegroupError as RegroupError

__version__ = "0.1.0"

_HOMES = {
    "barrier": "_api",
    "broadcast": "_api",
    "fail": "_api",
    "report": "_api",
    "section": "_api",
    "synchronize": "_api",
    "RegroupError": "_errors",
}

__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'regroup' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_HOMES[name], globals(), level=1), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
