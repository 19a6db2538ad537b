"""
A rank that dials PyTorch's store before rank 0 has opened it sleeps for half a second or more before it tries again.
Imports hide that in a cold start. In a warm one it would be most of the time, so the rank waits for the port itself.
"""

from __future__ import annotations

import time

from .._imports import on_load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

#: After this many seconds the wait is left to torch, with its own timeout and its own messages.
_LONGEST = 3


def _await_port(host: str, port: int) -> None:
    # torch has imported it.
    import socket

    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST:
        try:
            # As bytes, since text would import the IDNA codec first.
            address: Any = (host.encode(), port)
            return socket.create_connection(address, _LONGEST).close()
        except ConnectionRefusedError:
            time.sleep(0.001 + waited / 20)
        except (OSError, AttributeError, TypeError, ValueError, OverflowError):
            return


def adapt() -> None:
    on_load("torch.distributed.rendezvous", _dial_promptly)


def _dial_promptly(rendezvous: ModuleType) -> None:
    """It does nothing if torch has renamed the function."""
    # torch has imported it.
    import functools

    names = vars(rendezvous)
    create = names.get("_create_c10d_store")
    if create is None:
        return

    @functools.wraps(create)
    def create_when_open(*args: Any, **options: Any) -> Any:
        if len(args) > 2 and args[2] != 0:
            _await_port(args[0], args[1])
        return create(*args, **options)

    names["_create_c10d_store"] = create_when_open
