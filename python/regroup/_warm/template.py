"""
The template's side of src/layers/worker-group/warm/messages.ts: it forks ranks on request, and says how they ended.

There are three kinds of process. The *keeper* is small, and only waits: if the template dies, the keeper inherits its
ranks and reports their exits. The *template* holds the imports. A *spare* is a fork that is not yet a rank.
"""

from __future__ import annotations

import _socket
import atexit
import gc
import os
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from .. import _wire
from . import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message

#: A scheduler may send these to every process of a job. Blocking them leaves their handlers as a rank should find them.
_BLOCKED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
#: Spares are forked after this many quiet seconds, so as not to slow the ranks that have just started.
_QUIET = 0.5


class Contents:
    """What a template holds, and so hands on to its ranks. This one holds what the process had at the start."""

    def begin(self, template: Template, prepare: Message) -> None:
        """Hears the supervisor's first message."""

    def work(self) -> bool:
        """Does one piece of outstanding work, and says whether there was any."""
        return False

    def facts(self) -> Message:
        """The fields of `Settled`."""
        return {"changed": None, "hidden": None}

    def forked(self) -> None:
        """Runs in each spare."""


class Template:
    def __init__(self, channel: _socket.socket, contents: Contents) -> None:
        """The template ends, and its ranks with it, when the channel is closed."""
        self._channel = channel
        self._contents = contents
        self._unread = b""
        self._requests: list[Message] = []
        self._ranks: set[int] = set()
        self._spares: dict[int, _socket.socket] = {}
        self._wanted = 0
        self._held = False
        self._environment = dict(os.environ)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        self._on_child: Any = signal.getsignal(signal.SIGCHLD)
        self._wake = os.pipe()

    def serve(self) -> Message:
        """Returns only in a new rank, with its order."""
        with never_returning_on_error():
            procfs.show([sys.executable, "(regroup template)"], map("=".join, self._environment.items()))
            procfs.adopt_orphans()
            if fork() != 0:
                self._keep()
            # Objects in cycles would otherwise never be finalized: a script's open files, for one.
            atexit.register(gc.unfreeze)
            os.set_blocking(self._wake[1], False)
            self.watch_children()
            self.send("Hello", pid=os.getpid())
            line = self._run()
            return self._become_rank(line)

    def send(self, tag: str, **fields: object) -> None:
        with suppress(OSError):
            self._channel.sendall(_wire.encode({"_tag": tag, **fields}), getattr(_socket, "MSG_NOSIGNAL", 0))

    @property
    def awaited(self) -> bool:
        """Whether the supervisor is waiting for the template."""
        return bool(self._requests)

    def listen(self, timeout: float) -> None:
        """Waits for a request, or for a child to end."""
        poll = select.poll()
        for descriptor in (self._channel.fileno(), self._wake[0]):
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(timeout * 1000):
            data = b""
            with suppress(ConnectionError):
                data = os.read(descriptor, 1 << 20)
            if not data:
                self._end()
            if descriptor == self._channel.fileno():
                *lines, self._unread = (self._unread + data).split(b"\n")
                self._requests += map(_wire.decode, lines)

    def watch_children(self) -> None:
        """A handler reports exits even during a long import. Call this after one, which may have replaced it."""
        replaced = signal.signal(signal.SIGCHLD, self._reap)
        if replaced != self._reap:
            self._on_child = replaced
        signal.set_wakeup_fd(self._wake[1], warn_on_full_buffer=False)

    def _run(self) -> _socket.socket:
        """Returns only in a spare, with its line to the template."""
        while not self._requests:
            self.listen(60)
        prepare = self._requests.pop(0)
        self._wanted = prepare["spares"]
        self._contents.begin(self, prepare)
        active = time.monotonic()
        while True:
            forking = self.awaited and self._requests[0]["_tag"] == "Fork"
            if not forking and self._contents.work():
                self.dismiss_spares()
                active = time.monotonic()
            elif self.awaited:
                request = self._requests.pop(0)
                active = time.monotonic()
                if request["_tag"] == "Settle":
                    self.send("Settled", **self._contents.facts())
                elif forking and (line := self._start(request["ranks"])) is not None:
                    return line
            elif len(self._spares) < self._wanted and time.monotonic() - active >= _QUIET:
                if (line := self._add_spare()) is not None:
                    return line
                self.listen(0)
            else:
                self.listen(min(max(time.monotonic() - active, 0.02), 1))

    def dismiss_spares(self) -> None:
        """They lack what has just been imported. Each ends when it finds its line closed."""
        for line in list(self._spares.values()):
            line.close()

    def _start(self, orders: list[Message]) -> _socket.socket | None:
        self._wanted = self._wanted and len(orders)
        started: list[tuple[int, _socket.socket]] = []
        with self._children_held():
            for order in orders:
                while not (ready := [pid for pid, line in self._spares.items() if line.fileno() >= 0]):
                    if (line := self._add_spare()) is not None:
                        for _, other in started:
                            other.close()
                        return line
                line = self._spares.pop(ready[0])
                self._ranks.add(ready[0])
                started.append((ready[0], line))
                with suppress(OSError):
                    line.sendall(_wire.encode(order), getattr(_socket, "MSG_NOSIGNAL", 0))
            # Each closes its line once it has its own session and streams, as a spawned process has from the start.
            for _, line in started:
                with suppress(OSError):
                    line.recv(1)
                line.close()
            self.send("Forked", pids=[pid for pid, _ in started])
        return None

    def _add_spare(self) -> _socket.socket | None:
        ours, theirs = _socket.socketpair()
        # A collection in a rank would write to every object of the template's, and so copy all their pages.
        gc.freeze()
        with self._children_held():
            pid = fork()
            if pid != 0:
                self._spares[pid] = ours
                theirs.close()
                return None
            self._ranks.clear()
            ours.close()
            return theirs

    @contextmanager
    def _children_held(self) -> Iterator[None]:
        """Puts off `_reap`, so that no exit is reported before its rank is."""
        held, self._held = self._held, True
        try:
            yield
        finally:
            self._held = held
            self._reap()

    def _reap(self, *_: object) -> None:
        if self._held:
            return
        # Not `waitpid(-1)`, which would take the children of a package that runs a program as it is imported.
        for pid in (*self._ranks, *self._spares):
            with suppress(ChildProcessError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended and pid in self._ranks:
                    self._ranks.discard(pid)
                    self._report(pid, status)
                elif ended:
                    self._spares.pop(pid).close()

    def _report(self, pid: int, status: int) -> None:
        self.send("Exited", pid=pid, status=os.waitstatus_to_exitcode(status))

    def _keep(self) -> NoReturn:
        with suppress(ChildProcessError):
            while True:
                self._report(*os.wait())
        # A write to a closed socket would make the supervisor drop what it has not read yet.
        with suppress(OSError):
            self._channel.shutdown(_socket.SHUT_WR)
            while self._channel.recv(1 << 16):
                pass
        os._exit(0)

    def _end(self) -> NoReturn:
        for pid in list(self._ranks):
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        os._exit(0)

    def _become_rank(self, line: _socket.socket) -> Message:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        self.dismiss_spares()
        self._channel.close()
        for descriptor in self._wake:
            os.close(descriptor)
        self._contents.forked()

        text = b""
        while not text.endswith(b"\n"):
            text += line.recv(1 << 20) or os._exit(0)
        order = _wire.decode(text)
        # Signals that came to the spare were not meant for this rank.
        for number in signal.sigpending():
            signal.sigwait([number])
        os.setsid()
        for descriptor, path in ((1, order["stdout"]), (2, order["stderr"])):
            opened = os.open(path, os.O_WRONLY)
            os.dup2(opened, descriptor)
            os.close(opened)
        if order["cpus"]:
            os.sched_setaffinity(0, order["cpus"])
        # Only the differences, so that what packages set as they were imported stays.
        variables = order["env"]
        for name in self._environment.keys() - variables.keys():
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in variables.items() if self._environment.get(name) != value})
        procfs.show(order["command"], map("=".join, variables.items()))
        line.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return order


@contextmanager
def never_returning_on_error() -> Iterator[None]:
    """Whatever goes wrong, a template must not fall back into the script, or into the code that it was forked from."""
    try:
        yield
    except BaseException:
        with suppress(BaseException):
            os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)


def fork() -> int:
    # Python warns of any thread, but a package that starts one of Python's is kept out, and native pools expect forks.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
