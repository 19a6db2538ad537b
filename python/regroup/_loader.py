"""
Keeps a DataLoader's workers alive while their rank handles SIGTERM. The signal goes to a whole process group, or under
Slurm to every process, and a rank whose loader has died cannot reach its save.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import os
import sys
import time

from . import _exit_status
from ._imports import on_load
from ._stacks import frames_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SIGNAL_HANDLING = "torch.utils.data._utils.signal_handling"

#: Newer versions of torch give their workers this name. The supervisor knows them by it.
_WORKER_NAME = "pt_data_worker"
#: Seconds that a loader's workers get to finish their batches when an exception ends the loop. torch gives each 5.
_LAST_BATCH_TIMEOUT = 0.2
_CO_GENERATOR = 0x20


def shield_loaders() -> None:
    """Keeps the workers of every loader that starts from now on alive through SIGTERM. It needs /proc."""
    on_load(SIGNAL_HANDLING, _shield)


def _shield(handling: Any) -> None:
    # Each worker calls this function first, and it makes SIGTERM fatal.
    set_handlers = getattr(handling, "_set_worker_signal_handlers", None)
    if set_handlers is None or getattr(set_handlers, "__module__", None) == __name__:
        return

    def set_and_shield() -> None:
        set_handlers()
        _survive_sigterm_with_rank()

    handling._set_worker_signal_handlers = set_and_shield
    on_load("multiprocessing.popen_fork", lambda module: _terminate_by_kill(module.Popen, handling))
    on_load("multiprocessing.popen_fork", lambda module: _shorten_joins(module.Popen))
    try:
        sys.modules["threading"]._register_atexit(_skip_joins)
    except (KeyError, AttributeError, RuntimeError):
        pass


def _read_proc(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _survives_sigterm(pid: int) -> bool:
    masks = (
        line.split()[1] for line in _read_proc(pid, "status").splitlines() if line.startswith(("SigCgt:", "SigIgn:"))
    )
    return any(int(mask, 16) >> (_signal.SIGTERM - 1) & 1 for mask in masks)


def _survive_sigterm_with_rank() -> None:
    worker, rank = os.getpid(), sys.modules["multiprocessing"].parent_process()
    if rank is None:
        return

    def handler(number: int, _: object) -> None:
        if os.getpid() != worker or not _survives_sigterm(rank.pid):
            _signal.signal(number, _signal.SIG_DFL)
            os.kill(os.getpid(), number)

    try:
        with open("/proc/self/comm", "w") as name:
            name.write(_WORKER_NAME)
        _signal.signal(_signal.SIGTERM, handler)
        _signal.siginterrupt(_signal.SIGTERM, False)
    except (OSError, ValueError):
        pass


def _terminate_by_kill(popen: Any, handling: Any) -> None:
    """Makes `terminate` kill a loader's worker, which now survives SIGTERM. Neither signal runs clean-up in it."""
    terminate = popen.terminate
    check = getattr(handling, "_error_if_any_worker_fails", None)
    killed: set[str] = set()

    def check_others() -> None:
        try:
            if check is not None:
                check()
        except RuntimeError as error:
            if not any(name in str(error) for name in killed):
                raise

    def terminate_or_kill(process: Any) -> None:
        if _read_proc(process.pid, "comm").strip() != _WORKER_NAME:
            terminate(process)
        else:
            killed.add(f"(pid {process.pid})")
            handling._error_if_any_worker_fails = check_others
            process.kill()

    popen.terminate = terminate_or_kill


def _shorten_joins(popen: Any) -> None:
    """Shortens the wait for a loader's workers after an exception, which is reported only once they are joined."""
    wait = popen.wait
    hurry_until = 0.0

    def wait_unless_failing(process: Any, timeout: float | None = None) -> Any:
        nonlocal hurry_until
        joiner = sys._getframe(1).f_back
        if timeout is None or joiner is None or joiner.f_code.co_name != "_shutdown_workers":
            return wait(process, timeout)
        if time.monotonic() < hurry_until:
            return wait(process, 0)
        status = wait(process, min(timeout, _LAST_BATCH_TIMEOUT))
        if status is not None or not _is_failing():
            return wait(process, max(timeout - _LAST_BATCH_TIMEOUT, 0))
        hurry_until = time.monotonic() + _LAST_BATCH_TIMEOUT
        return None

    popen.wait = wait_unless_failing


def _is_failing() -> bool:
    """Whether an exception is unwinding the stack. A finalizer cannot see it, but its traceback refers to a frame."""
    if _exit_status.failure is not None:
        return True
    # Generators are left out, because `break` ends one with an exception too.
    frames = [frame for frame in frames_of(sys._getframe(1)) if not frame.f_code.co_flags & _CO_GENERATOR]
    return any(type(each).__name__ == "traceback" for each in gc.get_referrers(*frames))


def _skip_joins() -> None:
    """After an exception, cuts the 5 s that torch waits at exit for each persistent worker of a pinning loader."""
    if hasattr(sys, "last_value"):
        vars(sys.modules["torch.utils.data._utils"])["MP_STATUS_CHECK_INTERVAL"] = 0.01
