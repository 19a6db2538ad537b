"""Finds the exception that is ending the main thread, without a hook that the script or torch could replace."""

from __future__ import annotations

import os
import sys

from ._stacks import is_user_code, of_threads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_MAX_TRACEBACK = 64 * 1024
_MAX_LINE = 4000
_GAP = "  [...]"
_MAX_CHAIN = 100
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
    """The uncaught exception, if any. The interpreter keeps the one that it printed in `sys.last_value`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or sys.flags.inspect or _sets_the_status(sys.excepthook):
        return None
    # Test runners, consoles and C callbacks set it too, and go on. Their exception never left the outermost frame.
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


def chain(error: BaseException | None) -> list[BaseException]:
    """The exception, the one that was being handled when it was raised, and so on."""
    errors: list[BaseException] = []
    while error is not None and len(errors) < _MAX_CHAIN:
        errors.append(error)
        error = error.__context__
    return errors


def failure_in(error: BaseException | None) -> BaseException | None:
    """The failure behind an exception: for `SystemExit`, the one being handled. An interruption is no failure."""
    error = next((one for one in chain(error) if not isinstance(one, SystemExit)), None)
    return None if type(error).__name__ in ("KeyboardInterrupt", "GeneratorExit", "CancelledError") else error


def handled_by_threads() -> dict[int, BaseException | None] | None:
    """The exception in whose `except` or `finally` block each other thread is. Python tells from 3.10 on."""
    if not hasattr(sys, "_current_exceptions"):
        return None
    found = of_threads(sys._current_exceptions)
    return {thread: failure_in(one[1] if isinstance(one, tuple) else one) for thread, one in found.items()}


def being_handled(thread: int) -> BaseException | None:
    return (handled_by_threads() or {}).get(thread)


def _shorten(text: str) -> str:
    """Keeps both ends, and between them the user's frames and the first and last line of each traceback."""
    lines = [line if len(line) <= _MAX_LINE else f"{line[:_MAX_LINE]} [...]" for line in text.split("\n")]
    bare = [line.lstrip(" |") for line in lines]
    frames = [index for index, line in enumerate(bare) if line.startswith('File "')]
    important = {
        index for index, line in enumerate(bare) if "most recent call last" in line or "above exception" in line
    }
    for index, following in zip(frames, [*frames[1:], len(lines) + 4]):
        if following > index + 4:
            important.update(range(index, index + 5))
        if is_user_code(bare[index].split('"')[1]):
            important.update((index, index + 1))
    everything = range(len(lines))
    kept: set[int] = set()
    for order, share in ((reversed(everything), 4), (everything, 4), (sorted(important, reverse=True), 3)):
        room = _MAX_TRACEBACK // share
        for index in order:
            if index < len(lines) and index not in kept:
                room -= len(lines[index]) + len(_GAP)
                if room < 0:
                    break
                kept.add(index)
    return "\n".join(lines[i] if i in kept else _GAP for i in everything if i in kept or i - 1 in kept)


def _checkpoint_rank_note(error: BaseException) -> str:
    """A note of this process's rank in a distributed checkpoint's group, by which that error numbers the ranks."""
    import traceback

    for one in chain(error):
        for frame, _ in traceback.walk_tb(one.__traceback__):
            if frame.f_code.co_filename.endswith("torch/distributed/checkpoint/utils.py"):
                own = getattr(frame.f_locals.get("self"), "rank", None)
                if own is not None and str(own) != os.environ.get("RANK"):
                    return f"(In the checkpoint's group, this process is RANK {own}.)\n"
    return ""


def describe(error: BaseException) -> dict[str, str]:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    text += _checkpoint_rank_note(error) if "CheckpointException ranks:" in text else ""
    # A syntax error's location comes before its own line, indented; notes come after.
    own = (line for line in traceback.format_exception_only(type(error), error) if not line.startswith(" "))
    summary = next(own, type(error).__name__).strip().split("\n")[0]
    return {"summary": summary[:1000], "traceback": text if len(text) <= _MAX_TRACEBACK else _shorten(text)}
