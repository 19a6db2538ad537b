"""What runs in the forks of `launch`'s caller: the template, and the ranks that call the function."""

from __future__ import annotations

import atexit
import io
import multiprocessing.util
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .. import _adapters, _probe
from .._warm import randomness
from .._warm.template import Contents, Template, never_returning_on_error


def serve(channel: socket.socket, other_end: socket.socket, work: Callable[[], object], folder: Path) -> NoReturn:
    with never_returning_on_error():
        other_end.close()
        # A notebook interrupts its kernel's whole process group.
        os.setsid()
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Template(channel, Contents()).serve()
        # From here on this is a rank. It drops the caller's exit handlers, which may remove files or stop a kernel.
        atexit._clear()
        atexit.register(vars(multiprocessing.util)["_exit_function"])
        _reopen_streams()
        randomness.reseed_after_fork()
        if "torch" in sys.modules:
            # torch has read the variable already. GNU OpenMP also hangs in a fork if the caller has used its pool.
            threads = os.environ.get("OMP_NUM_THREADS", "")
            sys.modules["torch"].set_num_threads(max(int(threads), 1) if threads.isdigit() else 1)
        _probe.start()
        _adapters.start()
        # multiprocessing's own start-up makes queues and locks work in a fork, and flushes the queues at the end.
        process: Any = multiprocessing.get_context("fork").Process(target=_call, args=(work, folder))
        process.daemon = False
        status = process._bootstrap()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                if stream is not None:
                    stream.flush()
        os._exit(status)


def collect(name: str, folder: Path) -> list[Any]:
    """The results of the attempt that succeeded, in rank order."""
    results = []
    for rank in map(int, (folder / "ranks").read_text().split()):
        path = folder / f"{rank}.result"
        # A rank that left through `sys.exit(0)` has no result.
        returned, value = pickle.loads(path.read_bytes()) if path.exists() else (True, None)
        if not returned:
            from .failure import ChildFailedError

            message = f"every rank finished, but the result of rank {rank} cannot be pickled: {value}"
            raise ChildFailedError(name, {"message": message, "ranks": [rank]})
        results.append(value)
    return results


def _reopen_streams() -> None:
    """Sends the rank's output to the supervisor, unbuffered as under `python -u`, instead of a notebook's kernel."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for descriptor in (1, 2)
    )


def _call(work: Callable[[], object], folder: Path) -> None:
    path = folder / f"{os.environ['RANK']}.result"
    path.unlink(missing_ok=True)
    try:
        result = work()
    except SystemExit:
        raise
    except BaseException as error:
        ours = error.__traceback__
        while ours is not None and ours.tb_next is not None and _is_ours(ours.tb_frame.f_code.co_filename):
            ours = ours.tb_next
        error.__traceback__ = ours
        sys.stderr.write("".join(traceback.format_exception(type(error), error, ours)))
        _probe.raised(error)
        raise SystemExit(1) from None
    try:
        stored = pickle.dumps((True, result))
    except Exception as error:
        # Failing now would stop ranks that are still saving their work.
        stored = pickle.dumps((False, f"{type(error).__name__}: {error}"))
    path.write_bytes(stored)


def _is_ours(file: str) -> bool:
    return os.path.dirname(file) == os.path.dirname(__file__)
