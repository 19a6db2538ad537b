"""Where the threads of this process are."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import gc
import os
import sys

from ._frames import is_joining

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

#: SIGRTMAX - 3 on Linux, which scripts have no use for. Only a rank that is about to be stopped is sent it.
_DUMP_SIGNAL = 61
_PACKAGE = os.path.dirname(__file__) + os.sep
_MAX_FRAMES = 100
_MAX_THREADS = 50


def dump_into(path: str) -> None:
    """Has a fatal signal, or the supervisor's last request, write the stacks to a file. Neither needs the GIL."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor)
    if _DUMP_SIGNAL < _signal.NSIG:
        faulthandler.register(_DUMP_SIGNAL, descriptor)


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame, but for the caller's."""
    # Python 3.11 can deadlock if the garbage collector runs inside this call.
    paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if paused:
        gc.disable()
    frames = sys._current_frames()
    if paused:
        gc.enable()
    frames.pop(_thread.get_ident(), None)
    return frames


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """The innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _format(frame: FrameType | None) -> str:
    frames = frames_of(frame)
    # What `python -m` or a warm start put below the script is not the user's.
    while len(frames) > 1 and frames[-1].f_code.co_filename.startswith((_PACKAGE, "<frozen runpy>")):
        frames.pop()
    # Source lines would need the disk, which may be what the rank is stuck on.
    lines = [f'  File "{f.f_code.co_filename}", line {f.f_lineno}, in {f.f_code.co_name}' for f in frames[:_MAX_FRAMES]]
    if len(frames) > _MAX_FRAMES:
        lines.append(f"  ... {len(frames) - _MAX_FRAMES} outer frames")
    return "\n".join(reversed(lines)) or "  (no Python code is running)"


def describe(main: int) -> str:
    """The stack that matters most, then each other thread's under its name, with blank lines between."""
    frames = current_frames()
    joining = is_joining(frames.get(main))
    parts = [_format(frames.pop(main, None))]
    threads = getattr(sys.modules.get("threading"), "_active", {})
    for ident, frame in list(frames.items())[:_MAX_THREADS]:
        thread = threads.get(ident)
        text = f"Thread {getattr(thread, 'name', ident)}:\n{_format(frame)}"
        if joining and not getattr(thread, "daemon", True):
            parts[0] += f"\n{text}"
        else:
            parts.append(text)
    return "\n\n".join(parts)
