"""
The template's side of the supervisor's warm/messages.ts: it forks ranks on request, and says how they ended.

There are four kinds of process:

- The *template* holds the imports.
- Its *parent* is small, and only waits. If the template dies, the parent inherits its ranks and reports their exits.
- A *spare* is a fork that is not yet a rank. There is one for each *slot*: a rank's index on its node.
- A *backup* is a fork from before an import, which takes the template's place if that import has to be undone.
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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from . import procfs, spare
from .connection import Connection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message

#: A scheduler may send these to every process of a job. Blocking them leaves their handlers as a rank should find them.
_BLOCKED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
#: Spares are forked after this many quiet seconds, so as not to slow the ranks that have just started.
_QUIET = 0.5
#: After this many spares of one slot have ended in their imports, its spares import nothing.
_MAX_LOST_SPARES = 20


class Contents:
    """What a template holds, and so hands on to its ranks. This one holds what the process had at the start."""

    #: Whether there are modules for each spare to import for itself.
    has_more = False

    def begin(self, template: Template, prepare: Message) -> None:
        """Receives the supervisor's first message."""

    def work(self) -> bool:
        """Does one piece of outstanding work, and says whether there was any."""
        return False

    def is_overdue(self) -> bool:
        """Whether a restart has waited for as long as the template can save it."""
        return True

    def check_files_early(self) -> None:
        """Runs when a restart begins, shortly before `facts` is asked for."""

    def facts(self) -> Message:
        """The fields of `Settled`."""
        return {"changed": None, "hidden": None}

    def forking(self) -> None:
        """Runs before each spare is forked."""

    def forked(self, connection: Connection, slot: int | None) -> None:
        """Runs in each spare. With a slot, it has that rank's environment, and must report the variables `read`."""

    def prepared(self, report: Message) -> None:
        """Receives a spare's report of its imports."""


class _Spare:
    def __init__(self, connection: Connection, slot: int, env: dict[str, str] | None) -> None:
        self.connection = connection
        self.slot = slot
        #: The environment with which it imports. Without one it imports nothing.
        self.env = env
        #: The variables that those imports read, once they are over.
        self.read: list[str] | None = [] if env is None else None

    def fits(self, env: dict[str, str]) -> bool:
        return self.read is not None and all((self.env or {}).get(name) == env.get(name) for name in self.read)


class Template:
    def __init__(self, channel: _socket.socket, contents: Contents) -> None:
        """The template ends, and its ranks with it, when the channel is closed."""
        self._channel = Connection(channel)
        self._contents = contents
        self._requests: list[Message] = []
        self._ranks: set[int] = set()
        self._spares: dict[int, _Spare] = {}
        #: Each backup, until it has been reaped. Only the newest has an open connection.
        self._backups: dict[int, Connection] = {}
        #: The environment that each rank is likely to have next.
        self._slots: list[dict[str, str]] = []
        self._per_attempt: list[str] = []
        self._lost: list[int] = []
        #: Whether it is dealing with its children or its channel, which a signal's handler must then leave alone.
        self.busy = False
        self._given = dict(os.environ)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        self._on_child: Any = signal.getsignal(signal.SIGCHLD)
        self._wake = os.pipe()

    def serve(self) -> Message:
        """Returns only in a new rank, with its assignment: variables, arguments, streams and CPUs."""
        with never_returning_on_error():
            procfs.show([sys.executable, "(regroup template)"], map("=".join, os.environ.items()))
            procfs.adopt_orphans()
            if procfs.fork() != 0:
                self._report_exits()
            # Objects in cycles would otherwise never be finalized: a script's open files, for one.
            atexit.register(gc.unfreeze)
            os.set_blocking(self._wake[1], False)
            self.watch_children()
            self.send("Hello", pid=os.getpid())
            connection = self._run()
            assignment = spare.become_rank(connection, self._given)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            return assignment

    def send(self, tag: str, **fields: object) -> None:
        with self._deferring_exits():
            self._channel.send({"_tag": tag, **fields})

    @property
    def hurried(self) -> bool:
        """Whether a restart is under way."""
        return bool(self._requests)

    @property
    def waited(self) -> float:
        """For how many seconds a restart has been waiting for nothing but the template."""
        now = time.monotonic()
        return max((now - request["at"] for request in self._requests if request["_tag"] == "Settle"), default=0.0)

    def listen(self, timeout: float) -> None:
        """Waits for a request, for a spare's report, or for a child to end."""
        importing = {each.connection.fileno(): each for each in self._importing()}
        poll = select.poll()
        for descriptor in (self._channel.fileno(), self._wake[0], *importing):
            poll.register(descriptor, select.POLLIN)
        ready = poll.poll(timeout * 1000)
        with self._deferring_exits():
            for descriptor, _ in ready:
                if descriptor == self._wake[0]:
                    os.read(descriptor, 1 << 16)
                elif descriptor == self._channel.fileno():
                    self._hear()
                elif not importing[descriptor].connection.closed:
                    self._hear_spare(importing[descriptor])

    def watch_children(self) -> None:
        """A handler reports exits even during a long import. Call this after one, which may have replaced it."""
        replaced = signal.signal(signal.SIGCHLD, self._reap)
        if replaced != self._reap:
            self._on_child = replaced
        signal.set_wakeup_fd(self._wake[1], warn_on_full_buffer=False)

    def end_spares(self) -> None:
        """Call it when they lack an import of the template's. Each ends when it finds its connection closed."""
        for each in list(self._spares.values()):
            each.connection.close()

    @property
    def has_backup(self) -> bool:
        return not all(connection.closed for connection in list(self._backups.values()))

    def back_up(self) -> bool:
        """Forks a backup in place of the last. It returns a second time, with True, if that one takes over."""
        self.end_spares()
        self._drop_backup()
        with self._deferring_exits():
            pid, connection = self._fork()
            if pid != 0:
                self._backups[pid] = connection
                return False
            left = connection.wait()
            connection.close()
            self._requests, self._channel.unread = left["requests"], os.fsencode(left["unread"])
            return True

    def go_back(self) -> NoReturn:
        """Ends this process, and has its backup go on. The template's parent inherits the ranks."""
        self.busy = True
        for pid, connection in self._backups.items():
            if not connection.closed:
                self._channel.send({"_tag": "Hello", "pid": pid})
                connection.send({"requests": self._requests, "unread": os.fsdecode(self._channel.unread)})
        os._exit(0)

    def _drop_backup(self) -> None:
        for connection in list(self._backups.values()):
            connection.close()

    def _hear(self) -> None:
        self._requests += [{**request, "at": time.monotonic()} for request in self._channel.receive()]
        if self._channel.closed:
            for pid in self._ranks:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            os._exit(0)

    def _hear_spare(self, one: _Spare) -> None:
        for report in one.connection.receive():
            one.read = report["read"]
            self._contents.prepared(report)
        if one.connection.closed:
            self._lost.append(one.slot)

    def _importing(self) -> list[_Spare]:
        return [each for each in list(self._spares.values()) if each.read is None and not each.connection.closed]

    def _run(self) -> Connection:
        """Returns only in a spare, with its connection to the template."""
        while not self._requests:
            self.listen(60)
        prepare = self._requests.pop(0)
        self._slots, self._per_attempt = prepare["ranks"], prepare.get("fleeting", [])
        self._contents.begin(self, prepare)
        active = time.monotonic()
        while True:
            tag = self._requests[0]["_tag"] if self._requests else None
            if tag == "Fork":
                if (connection := self._start(self._requests[0]["ranks"])) is not None:
                    return connection
                del self._requests[0]
            elif self._contents.work():
                self.end_spares()
            elif tag is not None:
                self._answer(tag)
            elif (slot := self._empty_slot()) is not None and time.monotonic() - active >= _QUIET:
                if (connection := self._add_spare(slot, self._contents.has_more)) is not None:
                    return connection
                self.listen(0)
                continue
            else:
                self.listen(min(max(time.monotonic() - active, 0.02), 1))
                continue
            active = time.monotonic()

    def _answer(self, tag: str) -> None:
        for each in self._importing():
            each.connection.send({"_tag": "Hurry"})
        if tag == "Hurry":
            self._contents.check_files_early()
        else:
            # They are importing what each rank would otherwise import for itself.
            while self._importing() and not self._contents.is_overdue():
                self.listen(0.05)
            self.send("Settled", **self._contents.facts())
        del self._requests[0]
        # `Fork` follows at once, and must not find an import under way.
        until = time.monotonic() + 1
        while tag == "Settle" and not self._requests and time.monotonic() < until:
            self.listen(until - time.monotonic())

    def _empty_slot(self) -> int | None:
        taken = {each.slot for each in list(self._spares.values()) if not each.connection.closed}
        return next((slot for slot in range(len(self._slots)) if slot not in taken), None)

    def _start(self, assignments: list[Message]) -> Connection | None:
        self._slots = self._slots and [assignment["env"] for assignment in assignments]
        started: list[int] = []
        with self._deferring_exits():
            waiting = {each.slot: pid for pid, each in self._spares.items() if not each.connection.closed}
            for slot, assignment in enumerate(assignments):
                pid = waiting.get(slot)
                if pid is None or not self._spares[pid].fits(assignment["env"]):
                    if (connection := self._add_spare(slot, False)) is not None:
                        return connection
                    pid = next(reversed(self._spares))
                started.append(pid)
                self._spares[pid].connection.send({"_tag": "Assignment", **assignment})
            # Each closes its connection once it has its own session and streams, like a spawned process.
            for pid in started:
                connection = self._spares.pop(pid).connection
                while not connection.closed:
                    connection.receive()
            self._ranks.update(started)
            self.send("Forked", pids=started)
        self.end_spares()
        return None

    def _add_spare(self, slot: int, importing: bool) -> Connection | None:
        self._drop_backup()
        self._contents.forking()
        env = None
        if importing and self._lost.count(slot) < _MAX_LOST_SPARES:
            env = {name: value for name, value in self._slots[slot].items() if name not in self._per_attempt}
        with self._deferring_exits():
            pid, connection = self._fork()
            if pid != 0:
                self._spares[pid] = _Spare(connection, slot, env)
                return None
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        self._channel.close()
        for descriptor in self._wake:
            os.close(descriptor)
        if env is not None:
            spare.adopt(env, self._given)
            self._given = env
        self._contents.forked(connection, None if env is None else slot)
        return connection

    def _fork(self) -> tuple[int, Connection]:
        """As `os.fork`, with this end of a connection between the two."""
        ours, theirs = map(Connection, _socket.socketpair())
        # A collection in a fork would write to every object of the template's, and so copy all their pages.
        gc.freeze()
        pid = procfs.fork()
        (theirs if pid else ours).close()
        if pid == 0:
            self.end_spares()
            for children in (self._ranks, self._spares, self._backups):
                children.clear()
        return pid, ours if pid else theirs

    @contextmanager
    def _deferring_exits(self) -> Iterator[None]:
        """Puts off `_reap`, so that no exit is reported before its rank is."""
        busy, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = busy
            self._reap()

    def _reap(self, *_: object) -> None:
        if self.busy:
            return
        self.busy = True
        # Not `waitpid(-1)`, which would take the children of a package that runs a program as it is imported.
        for pid in (*self._ranks, *self._spares, *self._backups):
            with suppress(ChildProcessError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended and pid in self._ranks:
                    self._ranks.discard(pid)
                    self._report(pid, status)
                elif ended and pid in self._backups:
                    self._backups.pop(pid).close()
                elif ended:
                    one = self._spares.pop(pid)
                    self._lost += [one.slot] if one.read is None and not one.connection.closed else []
                    one.connection.close()
        self.busy = False

    def _report(self, pid: int, status: int) -> None:
        self._channel.send({"_tag": "Exited", "pid": pid, "status": os.waitstatus_to_exitcode(status)})

    def _report_exits(self) -> NoReturn:
        with suppress(ChildProcessError):
            while True:
                self._report(*os.wait())
        self._channel.linger()
        os._exit(0)


@contextmanager
def never_returning_on_error() -> Iterator[None]:
    """Whatever goes wrong, a template must not fall back into the script, or into the code that it was forked from."""
    try:
        yield
    except BaseException:
        with suppress(BaseException):
            os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)
