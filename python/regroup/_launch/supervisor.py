"""Runs the `regroup` command for the length of one launch."""

from __future__ import annotations

import codecs
import os
import selectors
import signal
import subprocess
import sys

_KEPT_CHARACTERS = 4000


class _Relay:
    """Copies the supervisor's streams to the caller's, which in a notebook are the cell's."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.stderr_tail = ""
        self._selector = selectors.PollSelector()
        for name in ("stdout", "stderr"):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self._selector.register(getattr(process, name), selectors.EVENT_READ, (name, decoder))

    def copy_until_closed(self) -> None:
        while self._selector.get_map():
            # The timeout lets an interrupt through even if another thread took the signal.
            for key, _ in self._selector.select(0.25):
                name, decoder = key.data
                data = os.read(key.fd, 1 << 16)
                if not data:
                    self._selector.unregister(key.fileobj)
                self._write(name, decoder.decode(data, not data))

    def _write(self, name: str, text: str) -> None:
        if name == "stderr":
            self.stderr_tail = (self.stderr_tail + text)[-_KEPT_CHARACTERS:]
        stream = getattr(sys, name)
        if stream is not None and text:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


def run(command: list[str], variables: dict[str, str], channel: int) -> tuple[int, str]:
    """Gives the exit status and the end of standard error. However this call ends, the job has ended too."""
    # The supervisor's standard input is never written to: when it closes, the supervisor knows that its caller died.
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=variables, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=[channel], start_new_session=True
    ) as process:
        relay = _Relay(process)
        try:
            relay.copy_until_closed()
        except BaseException:
            process.terminate()
            try:
                relay.copy_until_closed()
            except BaseException:
                # A second interrupt skips the grace period.
                process.send_signal(signal.SIGINT)
                process.communicate()
            process.wait()
            raise
        return process.wait(), relay.stderr_tail
