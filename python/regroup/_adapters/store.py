"""
Fits torch to the store that the launcher serves.

torch has one switch, `TORCHELASTIC_USE_AGENT_STORE`, which says that somebody else serves every store, on any port.
Here that holds for the launcher's port alone: on any other, rank 0 hosts. A change does nothing if torch has renamed
what it needs.
"""

from __future__ import annotations

import os
import sys
import time

from .._imports import on_load
from . import generations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

#: The first and the last version of torch whose protocol the launcher speaks.
_SPOKEN = ((2, 1), (2, 14))
#: After this many seconds the wait for rank 0's port is left to torch, with its own timeout and its own messages.
_LONGEST = 3
#: The first parameters of `TCPStore`.
_PARAMETERS = ("host_name", "port", "world_size", "is_master")


class _Served:
    """The launcher's store."""

    def __init__(self, address: str, port: int, fallback_port: int) -> None:
        self.address = address
        self.port = port
        self.fallback_port = fallback_port

    def redirect(self, options: dict[str, Any]) -> bool:
        """Changes the arguments of a `TCPStore` that is meant to be this one. True if the launcher will answer it."""
        host = options.get("host_name")
        if options.get("port") != self.port:
            return False
        if host != self.address and (options.get("is_master") or _is_this_machine(host)):
            if not _is_this_machine(self.address):
                return False
            # The launcher may listen on one address alone, where torch would have listened on all.
            options["host_name"] = self.address
        if not _is_spoken():
            options["port"] = self.fallback_port
            return False
        options["is_master"] = False
        return True


def adapt() -> None:
    served = None
    if described := os.environ.get("REGROUP_TORCH_STORE"):
        address, port, fallback_port, error_file = described.split(" ", 3)
        # A launcher that a rank has started gives its workers other error files, and its own word on the store.
        if error_file != os.environ.get("TORCHELASTIC_ERROR_FILE"):
            return
        served = _Served(address, int(port), int(fallback_port))
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return
    on_load("torch.distributed.rendezvous", lambda rendezvous: _choose_hosts(rendezvous, served))
    on_load("torch.distributed.distributed_c10d", generations.separate)


def _is_spoken() -> bool:
    # `torch.__version__` may not be set yet.
    version = getattr(sys.modules.get("torch.version"), "__version__", "")
    return _SPOKEN[0] <= tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) <= _SPOKEN[1]


def _is_this_machine(host: Any) -> bool:
    # torch has imported them.
    import socket
    from contextlib import suppress

    with suppress(OSError, AttributeError, ValueError):
        # As bytes, since text would import the IDNA codec first.
        for family, kind, _, _, address in socket.getaddrinfo(host.encode(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return True
    return False


def _await_port(host: Any, port: Any) -> None:
    """
    A client that dials before rank 0 listens sleeps for half a second or more before it tries again. Imports hide that
    in a cold start. In a warm one it would be most of the time.
    """
    import socket

    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST:
        try:
            return socket.create_connection((host.encode(), port), _LONGEST).close()
        except ConnectionRefusedError:
            time.sleep(0.001 + waited / 20)
        except (OSError, AttributeError, TypeError, ValueError, OverflowError):
            return


def _choose_hosts(rendezvous: ModuleType, served: _Served | None) -> None:
    """Has rank 0 ask to host every store, and makes it a client where the launcher is the host."""
    import functools
    import posix

    names = vars(rendezvous)
    store_class: Any = names.get("TCPStore")
    if store_class is None:
        return
    construct = store_class.__init__

    @functools.wraps(construct)
    def __init__(self: object, *args: Any, **options: Any) -> None:
        given = dict(zip(_PARAMETERS, args))
        options = dict(**given, **options)
        is_scripts = sys._getframe(1).f_globals is not names
        if served is not None and served.redirect(options):
            if is_scripts:
                generations.separate_when_given(served.port)
        elif options.get("is_master"):
            # Else torch's native code takes a busy MASTER_PORT for the launcher's, and joins another job's store.
            if str(options.get("port")) == os.environ.get("MASTER_PORT"):
                posix.putenv(b"TORCHELASTIC_USE_AGENT_STORE", b"False")
        elif not is_scripts:
            _await_port(options.get("host_name"), options.get("port"))
        construct(self, *[options.pop(name) for name in given], *args[len(given) :], **options)

    store_class.__init__ = __init__
    if served is not None:
        names["_torchelastic_use_agent_store"] = lambda: False
