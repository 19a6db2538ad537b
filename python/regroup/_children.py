"""
A rank's child processes, such as a loader's workers, have no probe. This is how the rank's probe learns where they
are, and what they died of.
"""

from __future__ import annotations

import _socket
import _thread
import atexit
import faulthandler
import os
import sys
import time

from . import _imports, _stacks, _uncaught, _waits, _wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._wire import Message

#: Seconds for all children to send their stacks. The supervisor waits a second for the probe's own answer.
_ANSWER_TIMEOUT = 0.5
_MAX_ASKED = 64
_MAX_SHOWN = 3
_MAX_READ = 1024 * 1024

_stack_file = ""


def start(spawn: Callable[[Callable[[], None]], None], is_child: bool) -> None:
    """Called in every Python process of a rank. `spawn` starts a thread."""
    global _stack_file
    _stack_file = os.environ.get("REGROUP_STACK_FILE", "")
    if not _stack_file or sys.platform != "linux":
        return

    def serve() -> None:
        main = _thread.get_ident()
        try:
            _imports.on_load("torch.utils.data._utils.signal_handling", _keep_faulthandler)
            spawn(lambda: _serve_stacks(main))
        except RuntimeError:
            # No thread can be started, which costs only this child's stack.
            pass

    def forked() -> None:
        # Only multiprocessing's forks get a thread. Another may need to have none, as to enter a namespace.
        caller = sys._getframe().f_back
        if caller is not None and caller.f_code.co_filename.endswith(("/popen_fork.py", "/forkserver.py")):
            serve()

    os.register_at_fork(after_in_child=forked)
    if is_child:
        atexit.register(_record_exception)
        if "--multiprocessing-fork" in sys.argv:
            _enable_stack_dumps()
            serve()


def _enable_stack_dumps() -> None:
    try:
        _stacks.dump_into(_stack_file)
    except OSError:
        pass


def _keep_faulthandler(signal_handling: Any) -> None:
    """Enables faulthandler again in a loader's worker, which replaces it by handlers that print no stack."""
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_beneath_ours() -> None:
        faulthandler.disable()
        set_handlers()
        _enable_stack_dumps()

    signal_handling._set_worker_signal_handlers = set_beneath_ours


def _address(pid: int) -> str:
    """A child's socket address. It is abstract, since workers come and go with each epoch and remove no files."""
    return f"\0{_stack_file[-80:]}.{pid}"


def _is_own_user(peer: _socket.socket) -> bool:
    """An abstract address has no permissions, so each end checks the other."""
    credentials = peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()


def _own_stack(main: int) -> str:
    """This child's stack as text, or nothing in a worker that only waits for its next task."""
    frames = _stacks.current_frames()
    own = _stacks.frames_of(frames.get(main))
    # A fork has its parent's frames beneath its own.
    names = [frame.f_code.co_name for frame in own]
    own = own[: names.index("_bootstrap")] if "_bootstrap" in names else own
    awaited = [frames[ident] for ident in _waits.threads(main, frames)]
    busy = [*own, *(frame for other in awaited for frame in _stacks.frames_of(other))]
    if _waits.is_waiting(frames.get(main)) and not any(
        _stacks.is_user_code(frame.f_code.co_filename) for frame in busy
    ):
        return ""
    title = "Loader worker" if "_worker_loop" in names else "Child process"
    lock = _waits.lock_file(frames.get(main))
    title += "" if lock is None else f", which waits for the lock file {lock}"
    threads = (f"\nIts thread:\n{_stacks.format_frames(_stacks.frames_of(other))}" for other in awaited)
    return f"{title}:\n{_stacks.format_frames(own)}{''.join(threads)}"


def _serve_stacks(main: int) -> None:
    try:
        server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        server.setblocking(True)
        server.bind(_address(os.getpid()))
        server.listen(8)
        while True:
            peer = _socket.socket(fileno=server._accept()[0])  # type: ignore[attr-defined]
            try:
                if _is_own_user(peer):
                    peer.send(_own_stack(main).encode(errors="replace"), _socket.MSG_NOSIGNAL)
            except ConnectionError:
                pass
            finally:
                peer.close()
    except Exception:
        # The child works on, and the rank's stack is shown without this one.
        pass


def stacks(pids: list[int]) -> list[str]:
    """Asks children for their stacks, without a signal. Idle ones are left out, and equal stacks are given once."""
    peers = {pid: _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET) for pid in pids[:_MAX_ASKED]}
    asked = []
    for pid, peer in peers.items():
        peer.setblocking(False)
        if peer.connect_ex(_address(pid)) == 0 and _is_own_user(peer):
            asked.append(pid)
    deadline = time.monotonic() + _ANSWER_TIMEOUT
    texts = []
    for pid in asked:
        peers[pid].settimeout(max(deadline - time.monotonic(), 0))
        try:
            texts.append(peers[pid].recv(1 << 16).decode(errors="replace"))
        except ConnectionError:
            pass
        except OSError:
            texts.append(f"Child process {pid} does not answer.")
    for peer in peers.values():
        peer.close()
    return [text for text in dict.fromkeys(texts) if text][:_MAX_SHOWN]


def _ranks() -> list[str]:
    return [os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")]


def _record_exception() -> None:
    error = _uncaught.find()
    if error is not None:
        record = {
            "name": os.path.basename(sys.argv[0]),
            "at": time.time(),
            "ranks": _ranks(),
            "exception": _uncaught.describe(error),
        }
        try:
            with open(f"{_stack_file}.children", "ab", buffering=0) as file:
                file.write(_wire.encode(record))
        except OSError:
            pass


def _tail(path: str) -> tuple[bytes, float]:
    """A file's last bytes, and when it was written."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - _MAX_READ, 0))
            return file.read(), status.st_mtime
    except OSError:
        return b"", 0


def deaths() -> list[Message]:
    """Children that died of an exception or a fatal signal, each as its `name`, the time `at` and the `exception`."""
    found: list[Message] = []
    if not _stack_file:
        return found
    for line in _tail(f"{_stack_file}.children")[0].splitlines():
        if line.startswith(b'{"name":') and line.endswith(b"}}"):
            death = _wire.decode(line)
            ranks = death.pop("ranks")
            found.append(death if ranks == _ranks() else {**death, "innerRank": ranks[0]})
    # This process is alive, so a fatal signal in its file was a child's.
    dumps, at = _tail(_stack_file)
    _, fatal, dump = dumps.decode(errors="replace").rpartition("Fatal Python error")
    _, current, frames = dump.partition("Current thread")
    if fatal and current:
        summary, frames = fatal + dump.split("\n")[0], frames.split("\n\n")[0]
        exception = {"summary": summary, "traceback": f"{summary}\n{current}{frames}"}
        found.append({"name": "", "at": at, "exception": exception})
    return found
