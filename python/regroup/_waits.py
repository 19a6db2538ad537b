"""Reads from a thread's frames what it waits for inside its own rank: a thread, a child process or a lock file."""

from __future__ import annotations

import sys

from ._frames import is_calling
from ._stacks import frames_of, is_user_code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType
    from typing import Any

_WAITING_FILES = ("/threading.py", "/queue.py", "/selectors.py")
_WAITING_FOLDERS = ("/concurrent/futures/", "/multiprocessing/", "/multiprocess/", "/asyncio/")
_POOLS = ("/futures/thread.py", "/pool.py")
#: The methods that a polling loop calls between its sleeps, and the modules of the objects that it polls.
_POLLS = {"is_alive", "is_set", "done", "empty", "qsize", "get_nowait"}
_POLLED_MODULES = ("threading", "queue", "_queue", "concurrent.futures._base")


def _waiting_frames(frame: FrameType | None) -> list[FrameType]:
    """The innermost frames, as far as they are those of the standard library's queues, futures, events and joins."""
    frames = []
    for one in frames_of(frame):
        path = one.f_code.co_filename
        if is_user_code(path) or not (path.endswith(_WAITING_FILES) or any(part in path for part in _WAITING_FOLDERS)):
            break
        frames.append(one)
    return frames


def is_waiting(frame: FrameType | None) -> bool:
    return bool(_waiting_frames(frame))


def _is_locking(frame: FrameType) -> bool:
    """Whether the frame is acquiring a lock, which is written in C and so has no frame of its own."""
    names = getattr(sys.modules.get("opcode"), "opname", None)
    step = names and names[frame.f_code.co_code[frame.f_lasti]]
    return step in ("BEFORE_WITH", "SETUP_WITH") or is_calling(frame, "acquire")


def objects(frame: FrameType | None) -> list[Any]:
    """The queue, future, event, lock, thread or process that the thread waits on or polls, with those inside it."""
    if frame is None or is_waiting(frame):
        return [one.f_locals["self"] for one in _waiting_frames(frame) if "self" in one.f_locals]
    if _is_locking(frame):
        return [one for one in _referenced([frame]) if _is_from(one, ("_thread",)) and repr(one).startswith("<locked")]
    is_polling = _POLLS.intersection(frame.f_code.co_names) and is_calling(frame, "sleep")
    return [one for one in _referenced([frame]) if _is_from(one, _POLLED_MODULES)] if is_polling else []


def _is_from(value: object, modules: tuple[str, ...]) -> bool:
    return any(getattr(base, "__module__", None) in modules for base in type(value).__mro__)


def _referenced(frames: Iterable[FrameType]) -> list[object]:
    """The objects that the frames' code refers to, and those objects' attributes."""
    named: list[object] = []
    for frame in frames:
        named += [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    # What `threading` itself keeps is shared by all threads.
    for value in [value for value in named if value is not sys.modules.get("threading")]:
        try:
            # Unlike `vars`, this runs no `__getattr__` of a proxy.
            named += list(object.__getattribute__(value, "__dict__").values())
        except (AttributeError, TypeError):
            pass
    return named


def reachable(frames: Iterable[FrameType]) -> set[int]:
    return set(map(id, _referenced(frames)))


def is_exiting(frame: FrameType | None) -> bool:
    """Whether the script is over, and Python waits for its threads or child processes."""
    frames = frames_of(frame)
    return bool(frames) and frames[-1].f_code.co_name in ("_shutdown", "_exit_function")


def _awaited_by(frame: FrameType, others: dict[int, FrameType]) -> list[int]:
    known = getattr(sys.modules.get("threading"), "_active", {})
    waited = set(map(id, objects(frame)))
    joined = [ident for ident in others if id(known.get(ident)) in waited]
    if joined or not (waited or is_waiting(frame)):
        return joined
    if is_exiting(frame):
        return [ident for ident in others if not getattr(known.get(ident), "daemon", True)]
    stacks = {ident: frames_of(other) for ident, other in others.items()}
    sharing = [ident for ident, frames in stacks.items() if waited & reachable(frames)]
    if sharing or not any(
        part in one.f_code.co_filename for one in _waiting_frames(frame) for part in _WAITING_FOLDERS
    ):
        return sharing
    # A pool's threads do not always hold the result that is waited for.
    paths = {ident: [one.f_code.co_filename for one in frames] for ident, frames in stacks.items()}
    return [
        ident for ident, own in paths.items() if any(p.endswith(_POOLS) for p in own) and any(map(is_user_code, own))
    ]


def threads(first: int, frames: dict[int, FrameType]) -> list[int]:
    """The threads that `first` waits for, and those that they wait for in turn, the furthest last."""
    chain = [first] if first in frames else []
    for ident in chain:
        chain += _awaited_by(frames[ident], {other: frame for other, frame in frames.items() if other not in chain})
    return chain[1:]


def _pids(children: Iterable[object]) -> list[int]:
    """The children's pids, read from `_popen` because the public `pid` raises for a closed process."""
    popens: list[Any] = [getattr(child, "_popen", None) for child in children]
    return [popen.pid for popen in popens if popen is not None]


def processes(frame: FrameType) -> list[int]:
    """The pids of the child processes that the thread may be waiting for."""
    waiting = _waiting_frames(frame)
    if not waiting:
        return []
    for one in frames_of(frame):
        # torch's DataLoader, and those that are modelled on it.
        if one.f_code.co_name == "_try_get_data":
            return _pids(getattr(one.f_locals.get("self"), "_workers", ()))
    if not any(part in one.f_code.co_filename for one in waiting for part in _WAITING_FOLDERS):
        return []
    modules = [sys.modules.get(f"{package}.process") for package in ("multiprocessing", "multiprocess")]
    children = [child for module in modules for child in list(getattr(module, "_children", ()))]
    waited = set(map(id, objects(frame)))
    return _pids([child for child in children if id(child) in waited] or children)


def lock_file(frame: FrameType | None) -> str | None:
    """The file for which the thread waits in torch's `FileBaton`, or in the package `filelock`."""
    for one in frames_of(frame):
        code = one.f_code
        if code.co_name == "wait" and code.co_filename.endswith("/file_baton.py"):
            return str(getattr(one.f_locals.get("self"), "lock_file_path", "")) or None
        if code.co_name == "acquire" and "/filelock/" in code.co_filename:
            return str(getattr(one.f_locals.get("self"), "lock_file", "")) or None
    return None
