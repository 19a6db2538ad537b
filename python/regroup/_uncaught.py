"""Finds the exception that is ending the main thread, without a hook that the script or torch could replace."""

from __future__ import annotations

import sys

_MAX_TRACEBACK = 64 * 1024


def find() -> BaseException | None:
    """The interpreter keeps the exception that it printed in `sys.last_value`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    if error is None or traceback is None or sys.flags.inspect:
        return None
    # So do test runners, consoles and C callbacks, which go on. Theirs never passed through the outermost frame.
    frame = traceback.tb_frame
    outermost = frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if outermost else None


def describe(error: BaseException) -> dict[str, str]:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    summary = traceback.format_exception_only(type(error), error)[-1].strip().split("\n")[0]
    return {"summary": summary[:1000], "traceback": text[-_MAX_TRACEBACK:]}
