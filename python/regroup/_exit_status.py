"""The status with which `SystemExit` is ending a script on torch. Python does not tell its exit handlers."""

from __future__ import annotations

import sys

#: The script's exit status once it has ended, if that is from 1 to 128. A higher one only passes on a signal.
failure: int | None = None


def note(leaving: SystemExit) -> None:
    global failure
    status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    if 0 < status <= 128 and "torch" in sys.modules:
        failure = status
