"""Checks, at each import of a warm rank, that the environment is what the module was prepared with."""

from __future__ import annotations

import os
import sys
import time
from typing import NoReturn

from .. import _probe
from .._link import Link
from . import statements, variables
from .history import Reach, Use
from .recorder import Recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message

#: The seconds for which a rank waits to be stopped.
_WAIT_FOR_STOP = 30


class Check:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._prepared_with = dict(os.environ)

    def assign(self, assignment: Message) -> None:
        self._assignment = assignment
        self._pid, self._folder = os.getpid(), os.getcwd()
        self._moved = set(variables.differing(self._prepared_with, assignment["env"]))

    def start(self, recorder: Recorder) -> None:
        self._recorder = recorder
        statements.watch(self._reach.modules, self._imported)

    def _imported(self, module: str) -> None:
        """In a cold rank this is when the module, and all that it imports, would read and set their variables."""
        uses = self._reach.take(module)
        if not uses:
            return
        written = {write for use in uses for write in use.writes.items()}
        for use in uses:
            prepared = use.step.changes
            for variable in (*variables.differing(prepared, variables.changes), *(self._moved & use.reads)):
                if (variable, prepared.get(variable, False)) not in written and use.may_read(variable):
                    self._start_again(use, variable)
        for use in uses:
            for variable, value in use.writes.items():
                variables.put(variable, value)
            for copy, copied in use.copies:
                for name in variables.differing(copied, os.environ):
                    copy.update({name: os.environ[name]}) if name in os.environ else copy.pop(name, None)

    def _start_again(self, use: Use, variable: str) -> NoReturn:
        """A rank that has met no other yet can start again alone. Otherwise the supervisor restarts them all."""
        env = self._assignment["env"]
        rank = (env["REGROUP_SOCKET"], int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["REGROUP_ATTEMPT"]))
        link = _probe.link() or Link(*rank)
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        alone = os.getpid() == self._pid and not link.is_ready and not (c10d and c10d.is_initialized())
        # After a new start the rank records what it sets now. A restart of the whole job is not risked twice.
        self._recorder.note_stale(variable) if alone else self._recorder.leave_to_ranks(use.module)
        link.send("Stale", module=use.module[:200], variable=variable[:200], alone=alone)
        link.flush(5)
        if not alone:
            time.sleep(_WAIT_FOR_STOP)
            os._exit(1)
        os.chdir(self._folder)
        os.execvpe(self._assignment["command"][0], self._assignment["command"], env)
