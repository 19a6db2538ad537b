from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

_ABORTED = "the collective was aborted: "


class RegroupError(RuntimeError):
    """A call of the API failed. `tag` is the name of the matching error of the supervisor."""

    def __init__(self, message: str, tag: str = "CollectiveAbortedError") -> None:
        super().__init__(message)
        self.tag = tag
        if str(message).startswith(_ABORTED):
            _shorten_aborts()


def _is_standard(hook: object) -> bool:
    """Whether it is Python's hook, or the one with which torch puts the rank before each line that Python's prints."""
    if getattr(hook, "__name__", None) == "_distributed_excepthook":
        return any(_is_standard(cell.cell_contents) for cell in getattr(hook, "__closure__", None) or ())
    return hook is sys.__excepthook__


def _shorten_aborts() -> None:
    """A casualty's traceback would distract from the cause, so it gets one line. A script's own hook is left alone."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        # An exception that was being handled, as when a `finally` block has a barrier, may be the cause itself.
        if kind is RegroupError and str(error).startswith(_ABORTED) and error.__context__ is None:
            print(f"regroup: rank {os.environ.get('RANK', 0)} stops, as {error}\n", end="", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    if _is_standard(previous):
        sys.excepthook = hook
