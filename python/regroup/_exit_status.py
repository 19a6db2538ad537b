"""The status with which `sys.exit` is ending a script on torch. Python does not tell its exit handlers."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

#: Once the script has ended: its status, if that is certain and from 1 to 128. A higher one passes a signal on.
failure: int | None = None

#: The last request to exit, and the outermost frame beneath it.
_last: tuple[SystemExit, FrameType] | None = None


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
            _last = request, frame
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


def _ended_by(request: SystemExit, script: FrameType) -> bool:
    """Whether the script has not moved since the request reached it, or only through a block that passed it on."""
    import opcode

    reached, code = request.__traceback__, script.f_code
    if reached is None or reached.tb_frame is not script:
        return False
    passed_on = opcode.opname[code.co_code[script.f_lasti]] == "RERAISE" and "SystemExit" not in code.co_names
    return script.f_lasti == reached.tb_lasti or passed_on
