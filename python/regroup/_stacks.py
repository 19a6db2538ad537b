"""Where the threads of this process are."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import TypeVar

    T = TypeVar("T")

#: SIGRTMAX - 3 on Linux, which scripts have no use for. Only a rank that is about to be stopped is sent it.
_DUMP_SIGNAL = 61
_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_MAX_FRAMES = 100
_MAX_OUTER_FRAMES = 20
_MAX_THREADS = 50


def dump_into(path: str) -> None:
    """Has a fatal signal, or the supervisor's last request, write the stacks to a file. Neither needs the GIL."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor)
    if _DUMP_SIGNAL < _signal.NSIG:
        faulthandler.register(_DUMP_SIGNAL, descriptor)


def of_threads(ask: Callable[[], dict[int, T]]) -> dict[int, T]:
    """Calls `sys._current_frames` or `sys._current_exceptions` safely, and leaves out the calling thread."""
    # Python 3.11 can deadlock if the garbage collector runs inside these calls.
    paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if paused:
        gc.disable()
    answers = ask()
    if paused:
        gc.enable()
    answers.pop(_thread.get_ident(), None)
    return answers


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread except the calling one."""
    return of_threads(sys._current_frames)


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """A frame and its callers, the innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_user_code(path: str) -> bool:
    """Whether the file is neither Python's, nor an installed package's, nor Regroup's."""
    return (
        not path.startswith(("<", _PACKAGE, _STANDARD))
        and "/site-packages/" not in path
        and "/dist-packages/" not in path
    )


def format_frames(frames: list[FrameType]) -> str:
    """Formats the result of `frames_of` as a traceback. Of a deep stack's outer frames, only the user's are kept."""
    # What `python -m` or a warm start put below the script is not the user's.
    while len(frames) > 1 and frames[-1].f_code.co_filename.startswith((_PACKAGE, "<frozen runpy>")):
        frames = frames[:-1]
    outer = [frame for frame in frames[_MAX_FRAMES:] if is_user_code(frame.f_code.co_filename)][:_MAX_OUTER_FRAMES]
    # Source lines would need the disk, which may be what the rank is stuck on.
    lines = [
        f'  File "{f.f_code.co_filename}", line {f.f_lineno}, in {f.f_code.co_name}'
        for f in frames[:_MAX_FRAMES] + outer
    ]
    if len(frames) > len(lines):
        lines.insert(_MAX_FRAMES, f"  ... {len(frames) - len(lines)} outer frames")
    return "\n".join(reversed(lines)) or "  (no Python code is running)"


def describe(main: int, awaited: list[int], children: list[str]) -> str:
    """
    The main thread's stack, then those of the threads and children that it waits for. Each other thread's follows
    after a blank line.
    """
    frames = current_frames()
    first = format_frames(frames_of(frames.pop(main, None)))
    threads = getattr(sys.modules.get("threading"), "_active", {})
    shown = [*awaited, *(ident for ident in frames if ident not in awaited)][:_MAX_THREADS]
    texts = [
        f"Thread {getattr(threads.get(ident), 'name', ident)}:\n{format_frames(frames_of(frames.get(ident)))}"
        for ident in shown
    ]
    return "\n\n".join(["\n".join([first, *texts[: len(awaited)], *children]), *texts[len(awaited) :]])
