"""Finds the exception that is ending the main thread, without a hook that the script or torch could replace."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_MAX_TRACEBACK = 64 * 1024
_EXITS = {"exit", "_exit", "quit", "SystemExit"}


def _sets_the_status(hook: object, depth: int = 0) -> bool:
    """Whether a hook, or one that it wraps as torch's does, may end the process with a status of its own, even 0."""
    if _EXITS.intersection(getattr(getattr(hook, "__code__", None), "co_names", ())):
        return True
    try:
        wrapped = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
    except ValueError:
        return False
    return depth < 8 and any(_sets_the_status(inner, depth + 1) for inner in wrapped if callable(inner))


def find() -> BaseException | None:
    """The interpreter keeps the exception that it printed in `sys.last_value`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or sys.flags.inspect or _sets_the_status(sys.excepthook):
        return None
    # So do test runners, consoles and C callbacks, which go on. Theirs never passed through the outermost frame.
    frame = getattr(getattr(sys, "last_traceback", None), "tb_frame", None)
    if frame is None or frame.f_back is not None or frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return None
    return error if frame.f_code.co_name in ("<module>", "_run_module_as_main") else None


def is_printed(error: BaseException, main_frames: list[FrameType]) -> bool:
    """Whether the main thread has left both the script and the hook, and waits for threads or exit handlers."""
    if not main_frames:
        return False
    outermost = main_frames[-1].f_code
    hook = getattr(sys.excepthook, "__code__", None)
    if outermost.co_name == "_shutdown":
        return True
    known = hook is not None or sys.excepthook is sys.__excepthook__
    in_script = error.__traceback__ is not None and error.__traceback__.tb_frame is main_frames[-1]
    return known and not in_script and outermost is not hook and not outermost.co_filename.endswith("/traceback.py")


def being_handled(thread: int) -> BaseException | None:
    """The exception in whose `except` or `finally` block a thread is. Python tells from 3.10 on."""
    found = sys._current_exceptions().get(thread) if hasattr(sys, "_current_exceptions") else None
    error = found[1] if isinstance(found, tuple) else found
    return error if isinstance(error, Exception) else None


def describe(error: BaseException) -> dict[str, str]:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    # A syntax error's place comes before its own line, indented; notes come after.
    own = (line for line in traceback.format_exception_only(type(error), error) if not line.startswith(" "))
    summary = next(own, type(error).__name__).strip().split("\n")[0]
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n[...]\n{text[-_MAX_TRACEBACK // 2 :]}"
    return {"summary": summary[:1000], "traceback": text}
