"""The status with which `sys.exit` is ending a script on torch. Python does not tell its exit handlers."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

#: Once the script has ended: its status, if that is certain and from 1 to 128. A higher one passes a signal on.
failure: int | None = None

#: The last request to exit, the outermost frame beneath it, and that frame's place.
_last: tuple[SystemExit, FrameType, int] | None = None


def note(request: SystemExit) -> None:
    """The script may yet catch it."""
    global _last
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    # On another thread, or in an exit handler, it sets no status.
    if frame.f_code.co_name not in ("<module>", "_run_module_as_main") or "torch" not in sys.modules:
        return
    _last = None
    if _status_of(request) is not None:
        try:
            # The request holds the script's frames. They must go before threads are joined, which they may be stopping.
            sys.modules["threading"]._register_atexit(_settle)
            _last = request, frame, frame.f_lasti
        except (KeyError, AttributeError, RuntimeError):
            pass


def _status_of(request: SystemExit) -> int | None:
    status = request.code if isinstance(request.code, int) else int(request.code is not None)
    return status if 0 < status <= 128 else None


def _settle() -> None:
    global _last, failure
    last, _last = _last, None
    if last is not None and not sys.flags.inspect and not hasattr(sys, "last_value") and _ended_by(*last):
        failure = _status_of(last[0])


def _ended_by(request: SystemExit, script: FrameType, place: int) -> bool:
    """Before Python 3.12, a traceback begins at the last frame that had a handler, which may be only `sys.exit`'s."""
    last = request.__traceback__
    if last is None or not _passed_on(script, place):
        return False
    return last.tb_next is None or _passed_on(last.tb_frame, last.tb_lasti)


def _passed_on(frame: FrameType, place: int) -> bool:
    """Whether the frame ended where the request reached it, or in a block that raised it again."""
    import opcode

    code, end = frame.f_code, frame.f_lasti
    return end == place or opcode.opname[code.co_code[end]] == "RERAISE" and "SystemExit" not in code.co_names
