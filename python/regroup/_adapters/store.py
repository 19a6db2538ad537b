"""
Fits torch to the store that the launcher serves.

torch has one switch, `TORCHELASTIC_USE_AGENT_STORE`, which says that somebody else serves every store, on any port.
Here that holds for the launcher's port alone: on any other, rank 0 hosts. Each patch is skipped if torch has
renamed what it needs.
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

#: The first and the last version of torch whose store protocol the launcher speaks.
_SUPPORTED_TORCH = ((2, 1), (2, 14))
#: After this many seconds the wait for rank 0's port is left to torch, with its own timeout and messages.
_MAX_PORT_WAIT = 3
#: The first parameters of `TCPStore`.
_PARAMETERS = ("host_name", "port", "world_size", "is_master")


class _LauncherStore:
    """The store that the launcher serves. With a torch that it does not support, rank 0 hosts on `fallback_port`."""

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
        if not _is_torch_supported():
            options["port"] = self.fallback_port
            return False
        options["is_master"] = False
        return True


def adapt() -> None:
    served = None
    if described := os.environ.get("REGROUP_TORCH_STORE"):
        address, port, fallback_port, error_file = described.split(" ", 3)
        # Another error file means that a rank has started its own launcher, whose workers must use that one's store.
        if error_file != os.environ.get("TORCHELASTIC_ERROR_FILE"):
            return
        served = _LauncherStore(address, int(port), int(fallback_port))
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return
    on_load("torch.distributed.rendezvous", lambda rendezvous: _choose_hosts(rendezvous, served))
    on_load("torch.distributed.distributed_c10d", generations.separate)


def _is_torch_supported() -> bool:
    # `torch.__version__` may not be set yet.
    version = getattr(sys.modules.get("torch.version"), "__version__", "")
    return (
        _SUPPORTED_TORCH[0]
        <= tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
        <= _SUPPORTED_TORCH[1]
    )


def _is_this_machine(host: Any) -> bool:
    # Imported late, when torch has already paid for them.
    import socket
    from contextlib import suppress

    with suppress(OSError, AttributeError, ValueError):
        # The host is passed as bytes, since text would import the IDNA codec.
        for family, kind, _, _, address in socket.getaddrinfo(host.encode(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return True
    return False


def _await_port(host: Any, port: Any) -> None:
    """
    Waits until rank 0 listens. torch's client sleeps for half a second or more after a refused connection, which
    imports hide in a cold start, and which would be most of a warm one.
    """
    import socket

    began = time.monotonic()
    while (waited := time.monotonic() - began) < _MAX_PORT_WAIT:
        try:
            return socket.create_connection((host.encode(), port), _MAX_PORT_WAIT).close()
        except ConnectionRefusedError:
            time.sleep(0.001 + waited / 20)
        except (OSError, AttributeError, TypeError, ValueError, OverflowError):
            return


def _choose_hosts(rendezvous: ModuleType, served: _LauncherStore | None) -> None:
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
        from_script = sys._getframe(1).f_globals is not names
        if served is not None and served.redirect(options):
            if from_script:
                generations.separate_when_given(served.port)
        elif options.get("is_master"):
            # Otherwise torch's C++ takes a busy MASTER_PORT for the launcher's store, and joins another job's.
            if str(options.get("port")) == os.environ.get("MASTER_PORT"):
                posix.putenv(b"TORCHELASTIC_USE_AGENT_STORE", b"False")
        elif not from_script:
            _await_port(options.get("host_name"), options.get("port"))
        construct(self, *[options.pop(name) for name in given], *args[len(given) :], **options)

    store_class.__init__ = __init__
    if served is not None:
        names["_torchelastic_use_agent_store"] = lambda: False
