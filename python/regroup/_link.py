"""A rank's connection to its supervisor. docs/protocol.md describes the messages."""

from __future__ import annotations

import _socket
import _thread
import os
import select
import time

from . import _versions, _wire
from ._errors import RegroupError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ._wire import Message

#: With this many frames unsent the supervisor is not reading, so `offer` drops its messages.
_MAX_BACKLOG = 10_000
#: While this many bytes are unsent, only the newest report of each set of metric names is kept, of so many sets.
_MAX_REPORT_BYTES = 256 * 1024
_MAX_REPORT_KINDS = 16
_MAX_METRICS = 64
#: The attempt may end with these, so they follow the reports that are held. Any other message overtakes them.
_LAST_WORDS = ("Fail", "Raised", "Exiting", "Stopping")
#: Sends must raise no SIGPIPE, whose fatal default action a script may have restored.
_NO_SIGNAL = getattr(_socket, "MSG_NOSIGNAL", 0)


class Link:
    """Any thread may send, and so may a signal handler. Only the probe's thread receives, by calling `pump`."""

    def __init__(self, path: str, rank: int, world_size: int, attempt: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.attempt = attempt
        self.closed = False
        #: Why nothing more will be answered: the attempt is over, or the supervisor is gone.
        self.ended: str | None = None
        #: Called on the thread that is about to wait for the other ranks in `ask`.
        self.before_asking: Callable[[], None] = lambda: None
        self.is_ready = False
        #: The latest value of each metric, for the next snapshot; and the step that `regroup.steps` is in.
        self.metrics: dict[str, float] = {}
        self.step: int | None = None
        self._handlers: dict[str, list[Callable[[Message], None]]] = {}
        self._waiters: dict[_thread.LockType, tuple[Callable[[Message], bool], list[Message]]] = {}
        self._rounds: dict[str, int] = {}
        self._welcomed = False
        self._inbox = bytearray()
        self._outbox: list[bytes | memoryview] = []
        self._queued = self._sent = 0
        self._reports: dict[tuple[str, ...] | None, dict[str, object]] = {}
        self._writing = _thread.allocate_lock()
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            self._socket.settimeout(10)
            self._socket.connect(path)
            self._socket.setblocking(False)
        except OSError:
            self._socket.close()
            raise
        package = _versions.describe()
        self.send("Hello", version=_wire.PROTOCOL_VERSION, rank=rank, pid=os.getpid(), client="python", package=package)

    def send(self, tag: str, **fields: object) -> None:
        """Never blocks: what the socket will not take now is sent later, in order. A field of None is sent as null."""
        if tag in _LAST_WORDS:
            self._send_reports()
        if not self.closed:
            frame = _wire.encode({"_tag": tag, "attempt": self.attempt, **fields})
            self._queued += len(frame)
            self._outbox.append(frame)
            self._write()

    def report(self, metrics: dict[str, float], **fields: object) -> None:
        """Sends a `Report`, or holds it in the place of an older one if the supervisor is behind."""
        for name, value in metrics.items():
            if len(self.metrics) < _MAX_METRICS or name in self.metrics:
                self.metrics[name] = value
        names = tuple(metrics)
        kind = names if len(self._reports) < _MAX_REPORT_KINDS or names in self._reports else None
        self._reports.pop(kind, None)
        self._reports[kind] = {"metrics": metrics, **fields}
        self._write()
        if not self._outbox or self._queued - self._sent < _MAX_REPORT_BYTES:
            self._send_reports()

    def _send_reports(self) -> None:
        for kind in list(self._reports):
            fields = self._reports.pop(kind, None)
            if fields is not None:
                self.send("Report", **fields)

    def offer(self, tag: str, **fields: object) -> None:
        """Like `send`, for a message that may be lost rather than pile up."""
        if len(self._outbox) < _MAX_BACKLOG:
            self.send(tag, **fields)

    def ready(self) -> None:
        """Says `Ready`, once."""
        if not self.is_ready:
            self.is_ready = True
            self.send("Ready")

    def on(self, tag: str, handler: Callable[[Message], None]) -> None:
        """Calls `handler` on the probe's thread for each later message with this tag. It must be quick."""
        self._handlers.setdefault(tag, []).append(handler)

    def ask(self, answers: Callable[[Message], bool], tag: str, **fields: object) -> Message:
        """Sends a message, and waits for the first that `answers` accepts. Raises if the attempt ends first."""
        self.before_asking()
        answered = _thread.allocate_lock()
        answered.acquire()
        answer: list[Message] = []
        self._waiters[answered] = (answers, answer)
        try:
            if self.ended is None:
                self.send(tag, **fields)
                self.flush()
                answered.acquire()
        finally:
            self._waiters.pop(answered, None)
        if not answer:
            raise RegroupError(f"the collective was aborted: {self.ended}")
        return answer[0]

    def round(self, operation: Message, payload: str | None = None, group: str = "world") -> list[str]:
        """Joins the group's next round, as `{"_tag": "allGather"}`, and gives the payloads that it released."""
        self.ready()
        while not self._welcomed and self.ended is None:
            time.sleep(0.001)
        number = self._rounds[group] = self._rounds.get(group, 0) + 1
        answer = self.ask(
            lambda m: m["_tag"] in ("Release", "Refuse") and m["group"] == group and m["round"] == number,
            "Join",
            group=group,
            round=number,
            operation=operation,
            **({} if payload is None else {"payload": payload}),
        )
        if answer["_tag"] == "Refuse":
            error = answer["error"]
            how = "aborted" if error["_tag"] == "CollectiveAbortedError" else "refused"
            raise RegroupError(f"the collective was {how}: {error.get('reason', error)}", error["_tag"])
        payloads: list[str] = answer["payloads"]
        return payloads

    def supervisor_pid(self) -> int:
        """It is 0 if the supervisor is outside this process's PID namespace."""
        credentials = self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return int(memoryview(credentials).cast("i")[0])

    def rounds(self) -> int:
        """How many rounds the rank has joined, in all groups."""
        return sum(self._rounds.copy().values())

    def flush(self, timeout: float = float("inf")) -> None:
        """Waits until the socket has taken all that was sent."""
        deadline = time.monotonic() + timeout
        while self._outbox and not self.closed and time.monotonic() < deadline:
            self._wait(select.POLLOUT, 0.05)
            self._write()

    def pump(self, timeout: float) -> None:
        """Waits up to `timeout` for the socket, then handles what has arrived."""
        if self._reports and not self._outbox:
            self._send_reports()
        if not self._wait(select.POLLIN | (select.POLLOUT if self._outbox else 0), timeout):
            return
        self._write()
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self.close("the supervisor is gone")
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._dispatch(_wire.decode(line))

    def close(self, reason: str) -> None:
        self.closed = True
        self._socket.close()
        self._end(reason)

    def _dispatch(self, message: Message) -> None:
        if message.get("attempt", self.attempt) != self.attempt:
            return
        if message["_tag"] == "Welcome" and not self._welcomed:
            self._rounds["world"] = message.get("rounds", 0)
            self._welcomed = True
        for handler in self._handlers.get(message["_tag"], ()):
            handler(message)
        for answered, (answers, answer) in self._waiters.copy().items():
            if answers(message) and self._waiters.pop(answered, None) is not None:
                answer.append(message)
                answered.release()
        if message["_tag"] == "Teardown":
            self._end(message["reason"])

    def _end(self, reason: str) -> None:
        self.ended = self.ended or reason
        for answered in self._waiters.copy():
            if self._waiters.pop(answered, None):
                answered.release()

    def _wait(self, events: int, timeout: float) -> bool:
        descriptor = self._socket.fileno()
        if descriptor < 0:
            return False
        poll = select.poll()
        poll.register(descriptor, events)
        return bool(poll.poll(max(timeout, 0) * 1000))

    def _write(self) -> None:
        # Whoever holds the lock writes for the others, so that a signal handler never waits for its own thread.
        while self._outbox and self._writing.acquire(False):
            try:
                while self._outbox:
                    frame = self._outbox[0]
                    sent = self._socket.send(frame, _NO_SIGNAL)
                    self._sent += sent
                    if sent == len(frame):
                        del self._outbox[0]
                    else:
                        self._outbox[0] = memoryview(frame)[sent:]
            except BlockingIOError:
                return
            except OSError:
                # The next `pump` sees the broken socket too, and closes the link.
                self._outbox.clear()
            finally:
                self._writing.release()
