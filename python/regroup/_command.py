"""Finds the supervisor. `main` is the wheel's `regroup`, so nothing that is slow to import comes before it."""

from __future__ import annotations

import os
import sys

_PACKAGE = os.path.dirname(os.path.realpath(__file__))
_SCRIPT = os.path.join("dist", "cli", "bin.js")


def main() -> None:
    """Becomes the supervisor, so that signals and the exit status are its own."""
    try:
        command = find()
        os.environ["REGROUP_OWN_PYTHON"] = sys.executable
        os.execv(command[0], [*command, *sys.argv[1:]])
    except (OSError, RuntimeError) as error:
        sys.exit(f"regroup: the supervisor cannot be started: {error}")


def find() -> list[str]:
    """The wheel's own supervisor, else the npm package's around this one, else the one on PATH."""
    own = os.path.join(_PACKAGE, _SCRIPT)
    if os.path.exists(own):
        return [os.path.join(_PACKAGE, "bin", "node"), own]
    import shutil

    # A notebook's kernel often lacks its environment's `bin` on PATH.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    node = shutil.which("node", path=path)
    around = os.path.normpath(os.path.join(_PACKAGE, "..", "..", _SCRIPT))
    if node and os.path.exists(around):
        return [node, around]
    command = shutil.which("regroup", path=path)
    if command is None:
        raise RuntimeError(
            "this copy of the package has no supervisor, and the regroup command is not on PATH. Regroup's "
            "wheel has one: build it in a clone with `npm run wheel`, and give it to `pip install --force-reinstall`"
        )
    script = os.path.realpath(command)
    if not (node and script.endswith(_SCRIPT)):
        return [command]
    _warn_of_first_release(script[: -len(_SCRIPT)])
    return [node, command]


def _warn_of_first_release(folder: str) -> None:
    """Every later supervisor names a mismatch by itself."""
    import json
    import warnings

    from . import __version__

    with open(os.path.join(folder, "package.json"), encoding="utf-8") as file:
        version = json.load(file)["version"]
    if version == "0.1.0":
        warnings.warn(
            f"the Python package regroup is {__version__}, but the supervisor in {folder} is {version}", stacklevel=2
        )
