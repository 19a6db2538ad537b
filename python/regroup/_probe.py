"""
Starts the probe, a thread that reports on a rank to its supervisor, in exactly one of the rank's processes.

That is the first Python process, unless it is only a wrapper, such as `conda run`, around the real script.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import time

from . import _children, _torch
from ._errors import RegroupError
from ._probe_thread import TICK, ProbeThread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ._link import Link

#: The variable with the pid of the process that runs the probe, so that its children start none.
_OWNER = "REGROUP_PROBE_PID"

_current: ProbeThread | None = None
#: In a child that may turn out to be the rank, because its parent is a wrapper: its pid and its main thread.
_candidate: tuple[int, int] | None = None
#: Why this rank has no link, although the launcher started it.
_unreachable: str | None = None
_starting = _thread.allocate_lock()
#: The real function. gevent and eventlet replace it by a greenlet, whose blocking calls would stop a forked child.
_start_thread = _thread.start_new_thread


def start() -> None:
    """Makes this process the rank that its environment names. Call it on the main thread. It never raises."""
    global _candidate
    if _current is not None or not os.environ.get("REGROUP_SOCKET"):
        return
    is_owner = os.environ.setdefault(_OWNER, str(os.getpid())) == str(os.getpid())
    _children.start(spawn, is_child=not is_owner)
    if is_owner:
        _connect(_thread.get_ident())
    elif not _proc_contains("self/cmdline", b"from multiprocessing.") and not _owner_has_torch():
        _candidate = (os.getpid(), _thread.get_ident())
        spawn(_take_over_once_torch_loads)


def link() -> Link | None:
    """The link to the supervisor. There is none outside the launcher, or in a child that the rank forked."""
    _take_over()
    return None if _current is None else _current.link


def group_link() -> Link | None:
    """The same, for a call whose answer depends on the group. A rank that has lost its launcher must not act alone."""
    found = link()
    if found is None and _unreachable is not None:
        raise RegroupError(f"this rank cannot reach its launcher at {os.environ.get('REGROUP_SOCKET')}: {_unreachable}")
    return found


def raised(error: BaseException) -> None:
    """For code that runs the script itself: this exception has been printed, and is ending the process."""
    if _current is not None:
        _current.raised(error)


def _connect(main: int) -> None:
    global _current, _unreachable
    try:
        os.register_at_fork(after_in_child=_leave_to_parent)
        _current = ProbeThread(main)
        _current.start(spawn)
    except Exception as error:
        _current, _unreachable = None, str(error)
        os.write(2, f"regroup: the probe did not start ({error!r}); the script runs on without it\n".encode())


def spawn(run: Callable[[], None]) -> None:
    # The thread inherits this mask, so the script's signals still go where they would have gone.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _start_thread(run, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _proc_contains(proc_file: str, text: bytes) -> bool:
    """Whether a file of /proc contains the text. True if it cannot be read, which keeps a child from taking over."""
    try:
        with open(f"/proc/{proc_file}", "rb") as lines:
            return any(text in line for line in lines)
    except OSError:
        return True


def _owner_has_torch() -> bool:
    """Whether the probe's process has loaded torch. If so it is the rank itself, and not a wrapper."""
    return _proc_contains(f"{os.environ.get(_OWNER)}/maps", b"libtorch")


def _take_over_once_torch_loads() -> None:
    while _candidate is not None:
        time.sleep(TICK)
        if _torch.loaded() is not None:
            _take_over()


def _take_over() -> None:
    """Starts a candidate's probe. A wrapper's child proves to be the rank by loading torch, or by calling the API."""
    global _candidate
    if _candidate is not None and _candidate[0] == os.getpid():
        with _starting:
            if _candidate is not None and not _owner_has_torch():
                os.environ[_OWNER] = str(os.getpid())
                _connect(_candidate[1])
            _candidate = None


def _leave_to_parent() -> None:
    global _current
    if _current is not None:
        _current.disown()
        _current = None
