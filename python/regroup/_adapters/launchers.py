"""Tells the supervisor when a rank starts workers of its own, which have no probe."""

from __future__ import annotations

import _socket
import os
import sys

from .. import _wire
from .._imports import on_load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def adapt() -> None:
    # These calls return at once, so that no stack or traceback shows them.
    on_load(
        "torch.distributed.elastic.agent.server.local_elastic_agent",
        lambda module: _tell_at(getattr(module, "LocalElasticAgent", None), "__init__"),
    )
    on_load("torch.multiprocessing.spawn", lambda module: _tell_at(getattr(module, "ProcessContext", None), "__init__"))
    on_load("accelerate.utils", lambda module: _tell_at(module, "prepare_simple_launcher_cmd_env"))


def _tell_at(owner: object, name: str) -> None:
    if owner is None or not hasattr(owner, name):
        return
    import functools

    original = getattr(owner, name)

    @functools.wraps(original)
    def telling(*args: Any, **options: Any) -> Any:
        _tell()
        return original(*args, **options)

    setattr(owner, name, telling)


def _tell() -> None:
    """The launcher may be the rank's child, which has no link, so this makes a connection of its own."""
    dist = sys.modules.get("torch.distributed")
    # A rank with a process group is a true one, and its children are its helpers.
    if dist is not None and dist.is_available() and dist.is_initialized():
        return
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(1)
        connection.connect(os.environ["REGROUP_SOCKET"])
        connection.sendall(_wire.encode({"_tag": "Launching", "attempt": int(os.environ["REGROUP_ATTEMPT"])}))
    except (OSError, KeyError):
        # It would only have been a warning.
        pass
    finally:
        connection.close()
