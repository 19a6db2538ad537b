"""
Lets gloo's threads finish before Python finalizes.

Such a thread frees a collective's tensors after it has woken the caller, and takes the GIL for that. If Python is
finalizing by then, the process aborts (pytorch/pytorch#190489), and a job that has finished would fail.
"""

from __future__ import annotations

import os
import time

#: The longest wait, in seconds.
_PATIENCE = 5


def _is_running(task: str) -> bool:
    try:
        with open(f"/proc/self/task/{task}/stat", "rb") as stat:
            return b" (pt_gloo_runloop) R " in stat.read()
    except OSError:
        return False


def wait_until_idle() -> None:
    """A thread that waits for the GIL wakes during the listing, which releases it."""
    until = time.monotonic() + _PATIENCE
    while os.path.isdir("/proc/self/task") and any(map(_is_running, os.listdir("/proc/self/task"))):
        if time.monotonic() > until:
            return
        time.sleep(0.001)
