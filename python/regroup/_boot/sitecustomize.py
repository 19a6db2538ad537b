"""
The launcher puts this folder first on PYTHONPATH, so every Python process of a rank runs this file before its script.

It makes `regroup` importable, starts the probe, and then gives way to the user's own `sitecustomize`. An older Python
than the probe supports must still be able to parse it. Under `regroup wrap` it starts the hook on torchrun instead.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def _load() -> "Callable[[], None]":
    if os.environ.get("REGROUP_WRAP"):
        from regroup import _wrap

        return _wrap.start
    from regroup import _adapters, _probe

    def start_rank() -> None:
        _probe.start()
        _adapters.start()

    def start_warm() -> None:
        from regroup import _warm

        _warm.start(start_rank)

    return start_warm if "REGROUP_TEMPLATE" in os.environ or "REGROUP_IMPORT_LOG" in os.environ else start_rank


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 9):  # noqa: UP036
        try:
            # From a wheel, this may be another Python's site-packages, so nothing else must come from it.
            sys.path.insert(0, os.path.dirname(os.path.dirname(here)))
            # npm installs no bytecode, and compiling the probe anew would cost every rank 10 ms.
            no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, False
            try:
                try:
                    __import__("regroup")
                finally:
                    del sys.path[0]
                start = _load()
            finally:
                sys.dont_write_bytecode = no_bytecode
            start()
        except Exception as error:
            sys.stderr.write(f"regroup: the probe did not load ({error!r}); the script runs on without it\n")
            if "REGROUP_TEMPLATE" in os.environ:
                os._exit(1)
    # Load the user's `sitecustomize` in place of this one. If there is none, `site` ignores the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_boot()
