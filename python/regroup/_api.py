"""What a script may tell its supervisor, and ask of the other ranks."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import math
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NoReturn, SupportsFloat, TypeVar

from . import _probe
from ._adapters import reports
from ._errors import RegroupError

T = TypeVar("T")

_MAX_PAYLOAD_BYTES = 16 * 1024 * 1024
_MAX_MESSAGE = 64 * 1024
_section_ids = itertools.count(1)


def number(value: SupportsFloat, what: str) -> float:
    """Converts to a float, also from NumPy's numbers and from tensors of one element."""
    try:
        if not isinstance(value, (str, bytes)):
            # torch warns when `float` is given a tensor that needs a gradient, as a loss does.
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{what} must be one number, not {value!r:.80}")


def _seconds(timeout: float | timedelta | None) -> float | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else number(timeout, "the timeout")
    if not seconds > 0:
        raise ValueError(f"the timeout must be more than 0 seconds, or None, not {timeout!r}")
    return None if seconds > threading.TIMEOUT_MAX else seconds


def report(metrics: Mapping[str, SupportsFloat] | None = None, step: SupportsFloat | None = None) -> None:
    """Records progress. It never waits for the supervisor."""
    values = {name: number(value, f"the metric {name!r}") for name, value in (metrics or {}).items()}
    fields: dict[str, object] = {}
    if step is not None:
        fields["step"] = at = number(step, "the step")
        if not math.isfinite(at):
            raise ValueError(f"the step must be finite, not {at}")
    if step is not None or "loss" in (metrics or {}):
        reports.leave_to_script()
    link = _probe.link()
    if link is not None:
        link.ready()
        if link.step is not None:
            fields.setdefault("step", link.step)
        link.report(values, **fields)


@contextlib.contextmanager
def section(name: str, timeout: float | timedelta | None = None) -> Iterator[None]:
    """Declares a slow phase. While it lasts, its own timeout replaces the other deadlines for this rank."""
    seconds = _seconds(timeout)
    link = _probe.link()
    if link is None:
        yield
        return
    key = next(_section_ids)
    link.send(
        "EnterSection", id=key, name=str(name)[:_MAX_MESSAGE], timeout=None if seconds is None else seconds * 1000
    )
    try:
        yield
    finally:
        link.send("LeaveSection", id=key)


def barrier() -> None:
    """Waits for every rank. It needs no process group."""
    link = _probe.group_link()
    if link is not None:
        link.round({"_tag": "barrier"})


def _pack(value: object) -> str:
    # JSON where it loses nothing, so that ranks in other languages can read it.
    with contextlib.suppress(TypeError, ValueError):
        if _is_plain(value):
            return json.dumps(value, allow_nan=False)
    return "pickle:" + base64.b64encode(pickle.dumps(value)).decode()


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) is list:
        return depth < 32 and all(_is_plain(item, depth + 1) for item in value)
    if type(value) is dict:
        return depth < 32 and all(type(key) is str and _is_plain(item, depth + 1) for key, item in value.items())
    return value is None or type(value) in (str, int, float, bool)


def broadcast(value: T, root: int = 0) -> T:
    """Gives every rank the root's value, which may be anything that pickles."""
    link = _probe.group_link()
    rank, size = (0, 1) if link is None else (link.rank, link.world_size)
    if type(root) is not int or not 0 <= root < size:
        raise ValueError(f"the root must be a rank from 0 to {size - 1}, not {root!r}")
    payload = _pack(value) if rank == root else None
    if payload is not None and len(payload) > _MAX_PAYLOAD_BYTES:
        raise ValueError(f"the value takes {len(payload)} bytes, and a broadcast carries {_MAX_PAYLOAD_BYTES} at most")
    if link is None:
        return value
    (text,) = link.round({"_tag": "broadcast", "root": root}, payload)
    if rank == root:
        return value
    sent: T = pickle.loads(base64.b64decode(text[7:])) if text.startswith("pickle:") else json.loads(text)
    return sent


def _end_attempt(tag: str, retry: bool, **fields: object) -> None:
    link = _probe.link()
    if link is not None:
        link.send("Fail", error={"_tag": tag, "ranks": [link.rank], **fields}, retry=retry)
        link.flush(5)


def fail(message: str, retry: bool = True) -> NoReturn:
    """Ends the attempt with this rank as the cause; with `retry=False`, the job. Raises `SystemExit`."""
    stack = "".join(traceback.format_stack(sys._getframe(1)))
    text = str(message)
    text = text if len(text) <= _MAX_MESSAGE else f"{text[:_MAX_MESSAGE]}…"
    summary = f"regroup.fail: {text}"
    _end_attempt(
        "UserExceptionWithTraceback",
        bool(retry),
        host=socket.gethostname(),
        summary=summary.split("\n")[0],
        traceback=f"Traceback (most recent call last):\n{stack}{summary}",
        error=text,
    )
    raise SystemExit(summary)


def _device() -> Any:
    """torch's module for the accelerator that this process has opened, if any."""
    torch = sys.modules.get("torch")
    for name in ("cuda", "npu", "xpu"):
        module = getattr(torch, name, None)
        if module is not None and module.is_initialized():
            return module
    return None


def synchronize(timeout: float | timedelta | None = 30) -> None:
    """Waits for the current device's work, and ends the attempt if it fails or is late. Without a device, returns."""
    seconds = _seconds(timeout)
    device = _device()
    if device is None:
        return
    # The current device belongs to the calling thread.
    index = device.current_device()
    failures: list[Exception] = []

    def wait() -> None:
        try:
            device.synchronize(index)
        except Exception as error:
            failures.append(error)

    # The device's own call cannot be interrupted, so another thread makes it.
    waiter = threading.Thread(target=wait, name="regroup.synchronize", daemon=True)
    waiter.start()
    waiter.join(seconds)
    if seconds is not None and waiter.is_alive():
        _end_attempt("StreamSyncTimeoutError", True, timeout=seconds * 1000)
        raise RegroupError(f"the device did not finish its work within {seconds:g} s", "StreamSyncTimeoutError")
    if failures:
        _end_attempt("StreamSyncFailedError", True, cause=str(failures[0]))
        raise RegroupError(f"the device failed: {failures[0]}", "StreamSyncFailedError") from failures[0]
