"""How a fork of the template becomes a rank."""

from __future__ import annotations

import os
import signal

from . import procfs
from .connection import Connection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message


def adopt(env: dict[str, str], given: dict[str, str]) -> None:
    """Changes only the differences, so that what the caller of `launch` has set since it began stays."""
    for name in given.keys() - env.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in env.items() if given.get(name) != value})


def become_rank(connection: Connection, given: dict[str, str]) -> Message:
    """Waits for an assignment, and gives it. `given` is the environment that the launcher has given so far."""
    while (assignment := connection.wait())["_tag"] != "Assignment":
        pass
    # Signals that came to the spare were not meant for this rank.
    for number in signal.sigpending():
        signal.sigwait([number])
    os.setsid()
    for descriptor, path in ((1, assignment["stdout"]), (2, assignment["stderr"])):
        opened = os.open(path, os.O_WRONLY)
        os.dup2(opened, descriptor)
        os.close(opened)
    if assignment["cpus"]:
        os.sched_setaffinity(0, assignment["cpus"])
    connection.close()
    adopt(assignment["env"], given)
    procfs.show(assignment["command"], map("=".join, assignment["env"].items()))
    return assignment
