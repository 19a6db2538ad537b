"""A socket over which the processes of a warm start exchange lines of JSON."""

from __future__ import annotations

import _socket
import os
import select
from contextlib import suppress

from .. import _wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message


class Connection:
    def __init__(self, socket: _socket.socket) -> None:
        self._socket = socket
        self.unread = b""
        self._early: list[Message] = []

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def closed(self) -> bool:
        return self.fileno() < 0

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Message) -> None:
        with suppress(OSError):
            self._socket.sendall(_wire.encode(message), getattr(_socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> list[Message]:
        """Reads once, and gives the messages that are whole. It closes the connection if the other end has."""
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(1 << 18)
        if not data:
            self.close()
        *lines, self.unread = (self.unread + data).split(b"\n")
        return [_wire.decode(line) for line in lines]

    def has_message(self, timeout: float) -> bool:
        """For a fork: waits up to `timeout` for a message. The process ends if the other end has closed."""
        poll = select.poll()
        poll.register(self, select.POLLIN)
        if poll.poll(0 if self._early else timeout * 1000):
            self._early += self.receive()
        if self.closed:
            os._exit(0)
        return bool(self._early)

    def wait(self) -> Message:
        """For a fork: its next message. The process ends if the other end has closed."""
        while not self._early:
            self.has_message(3600)
        return self._early.pop(0)

    def linger(self) -> None:
        """Waits for the other end to close, which a write to a closed socket would make drop what it has not read."""
        with suppress(OSError):
            self._socket.shutdown(_socket.SHUT_WR)
            while self._socket.recv(1 << 16):
                pass
