"""Which releases of this package a rank has, for the supervisor to compare with its own."""

from __future__ import annotations

import os
from _frozen_importlib_external import PathFinder

from . import __version__


def describe() -> dict[str, str]:
    """`running` is this copy. The supervisor puts its own ahead of one that is `installed` in the rank's Python."""
    spec = PathFinder.find_spec("regroup")
    if spec is not None and spec.origin is not None and os.path.dirname(spec.origin) != os.path.dirname(__file__):
        try:
            with open(spec.origin, "rb") as lines:
                for line in lines:
                    if line.startswith(b'__version__ = "'):
                        return {"running": __version__, "installed": line.split(b'"')[1].decode(errors="replace")}
        except OSError:
            pass
    return {"running": __version__}
