"""The status with which `SystemExit` is ending a script on torch. Python does not tell its exit handlers."""

from __future__ import annotations

import sys

#: Once the script has ended: its status, if that is from 1 to 128. A higher one passes a signal on.
failure: int | None = None


def note(leaving: SystemExit) -> None:
    global failure
    status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    if 0 < status <= 128 and "torch" in sys.modules:
        failure = status
