"""LLVM's and Intel's OpenMP read their variables anew in a fork, which must find them as it first did."""

from __future__ import annotations

import os
import posix
import sys
from collections.abc import Iterator
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .variables import Changes

_settings: Changes = {}
_has_started = False


def note(changes: Changes) -> None:
    """Call it after each import, with the changes that the environment had for it."""
    global _settings, _has_started
    if not _has_started:
        _settings = {name: value for name, value in changes.items() if name.startswith(("OMP_", "GOMP_", "KMP_"))}
        # NumPy may load it, but it first reads them when it is used, as the import of torch does.
        _has_started = "torch" in sys.modules


@contextmanager
def settings_in_place() -> Iterator[None]:
    _put(_settings)
    try:
        yield
    finally:
        _put({name: os.environ.get(name) for name in _settings})


def _put(values: Changes) -> None:
    for name, value in values.items():
        posix.unsetenv(name) if value is None else posix.putenv(name, value)
