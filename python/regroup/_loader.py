"""
Keeps a DataLoader's processes alive through a pre-emption. Slurm signals every process of a job, and a rank whose
loader has died cannot reach its next save.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from typing import Any


@functools.cache
def shield_loaders() -> None:
    """From now on, a loader process that this one forks lives until this one ends it or is gone."""
    if hasattr(signal, "sigtimedwait"):
        os.register_at_fork(after_in_child=functools.partial(_in_child, os.getpid()))


def _in_child(rank: int) -> None:
    # Only a loader process calls this function of torch's, which makes SIGTERM fatal. Other forks are left as they are.
    handling: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    set_handlers = getattr(handling, "_set_worker_signal_handlers", None)
    if set_handlers is None or os.getppid() != rank:
        return
    child = os.getpid()

    def set_and_shield() -> None:
        if os.getpid() == child:
            _block_sigterm()
            threading.Thread(target=_outlast, args=(rank,), name="regroup.loader", daemon=True).start()
        set_handlers()

    handling._set_worker_signal_handlers = set_and_shield


def _block_sigterm() -> None:
    """Only a wait for a blocked signal tells its sender. A dataset's own children must not inherit the block."""
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    popen: Any = __import__("subprocess").Popen
    start = popen.__init__

    @functools.wraps(start)
    def start_unblocked(*args: object, **kwargs: object) -> None:
        mask = unblock()
        try:
            start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    popen.__init__ = start_unblocked
    os.register_at_fork(after_in_child=unblock)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _outlast(rank: int) -> None:
    sent: signal.struct_siginfo | None = signal.sigwaitinfo([signal.SIGTERM])
    while os.getppid() == rank and (sent is None or sent.si_pid != rank):
        sent = signal.sigtimedwait([signal.SIGTERM], 0.02)
    os._exit(0)
