"""The template of a script: it imports each module that a rank adds to the import log."""

from __future__ import annotations

import _socket
import os
import sys
import time
from collections import deque
from contextlib import nullcontext
from typing import NoReturn

from .._handling import hook_system_exit
from . import procfs, recorder, variables
from .check import Check
from .connection import Connection
from .import_log import ImportLog, ImportRecord
from .imports import Importer, Limits
from .pace import Pace, interrupted_by
from .places import Places, script_folder
from .printed import Printed
from .template import Contents, Template, never_returning_on_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message

#: The seconds of importing that an undone import may take with it.
_BACKUP_EVERY = 0.1
#: A restart waits for imports that it may not need for as long as the others have saved it, and these seconds more.
_ALLOWANCE = 0.5
#: A check of every module's file is good for this many seconds. Those that installers replace are checked each time.
_FRESH = 1


def serve_template(address: str) -> Check:
    """Returns only in a new rank, whose script should then run."""
    with never_returning_on_error():
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        channel.connect(address)
        # It empties the cache of types, which in a fork would copy a thousand pages.
        hook_system_exit()
        packages = _Packages()
        assignment = Template(channel, packages).serve()
        sys.argv[len(sys.argv) - len(assignment["args"]) :] = assignment["args"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[1:] = assignment["command"][1:]
        packages.printed.replay()
        packages.check.assign(assignment)
        return packages.check


class _Packages(Contents):
    def begin(self, template: Template, prepare: Message) -> None:
        self._template = template
        self._own_variables, self._per_attempt = set(prepare["own"]), set(prepare["fleeting"])
        self._log = ImportLog(prepare["importLog"], int(os.environ["REGROUP_ATTEMPT"]))
        self._queue: deque[str] = deque()
        self._tried: set[str] = set()
        self._places = Places(self._log)
        self._pace = Pace(self._log.path, lambda time: template.listen(0 if template.hurried else time))
        limits = Limits(self._own_variables, self._per_attempt, self._pace.keep, self._refused, self._undo)
        self._importer = Importer(self._log, script_folder(), limits)
        self.printed = Printed(self._log.path)
        #: The importer's last step that the backup has, and the time of the steps since.
        self._backed_up, self._at_risk = 0, 0.0
        self._has_undone = False
        #: Its last step before it last made ready for forks.
        self._tidied = 0
        self._saved = 0.0
        self._looked_at = float("-inf")
        if prepare["guess"]:
            from .guess import likely_imports

            for record in likely_imports():
                self._log.modules.setdefault(record.name, record)
                self._queue.append(record.name)

    def work(self) -> bool:
        self._read_log()
        while self._queue:
            record = self._log.modules[self._queue[0]]
            if not self._is_due(record):
                self._queue.popleft()
            elif self._log.is_left(record.name, "spare"):
                self._queue.popleft()
                self.has_more = True
                self._template.end_spares()
            elif self._is_doubtful(record) and self.is_overdue():
                return False
            else:
                self._load(record)
                return True
        return False

    def check_files_early(self) -> None:
        self._importer.installs.changed(True)
        self._looked_at = time.monotonic()

    def facts(self) -> Message:
        every_file = time.monotonic() - self._looked_at > _FRESH
        return {
            "changed": self._importer.installs.changed(every_file),
            "hidden": self._places.hidden(self._importer.sought),
        }

    def forking(self) -> None:
        self._importer.reach()
        if not self._template.hurried and self._tidied < self._importer.steps:
            self._tidied = self._importer.steps
            self._importer.installs.watch()
            procfs.use_huge_pages()

    def forked(self, connection: Connection, slot: int | None) -> None:
        importer = self._importer
        importer.streams.reseed()
        importer.installs.folders.close()
        if slot is not None:
            self._import_in_spare(connection, slot)
        importer.finish()
        # The user's folders may have changed by the time that this is a rank.
        for folder, finder in list(sys.path_importer_cache.items()):
            if finder is None or not recorder.is_installed(folder + os.sep):
                del sys.path_importer_cache[folder]
        self.check = Check(importer.reach())

    def prepared(self, report: Message) -> None:
        self._importer.installs.take_over(report["installs"])
        self._importer.sought.update(report["sought"])

    def _import_in_spare(self, connection: Connection, slot: int) -> None:
        def end() -> NoReturn:
            os._exit(0)

        importer, inherited = self._importer, self._importer.steps
        pace = Pace(self._log.path, connection.has_message)
        importer.go_on_in_spare(Limits(set(), self._per_attempt, pace.keep, lambda *_: None, end))
        self.printed.start_afresh()
        varying: set[str] = set()
        for record in self._log.modules.values():
            changes = record.for_slot(slot)
            if changes is not None and self._is_due(record) and self._log.is_left(record.name, "spare"):
                importer.load(record.name, changes, record.members)
                self.printed.keep()
                varying.update(*(variables.differing(changes, other) for other in record.changes.values()))
        uses = [use for use in importer.history.uses.values() if use.step.number > inherited]
        read = [variable for variable in self._own_variables if any(use.may_read(variable) for use in uses)]
        # What the ranks set differently, they are likely to have made from their rank, which a resize may change.
        read += ["RANK"] if any(use.may_read(variable) for use in uses for variable in varying) else []
        importer.reach()
        connection.send({"read": read, "installs": importer.installs.hand_over(), "sought": [*importer.sought]})

    def _is_due(self, record: ImportRecord) -> bool:
        name = record.name
        # One that is known but not loaded has failed to load, as optional parts of packages do.
        is_known = name in sys.modules or name in self._importer.history.imports
        if name in self._tried or (is_known and not record.members) or self._log.is_left(name, "rank"):
            return False
        return self._places.agree(record)

    def _is_doubtful(self, record: ImportRecord) -> bool:
        """Whether a restart may gain nothing from it: it is not needed at once, or it may have to be undone."""
        return record.late or self._has_undone

    def is_overdue(self) -> bool:
        return self._template.waited > self._saved + _ALLOWANCE

    def _load(self, record: ImportRecord) -> None:
        template, importer = self._template, self._importer
        if not template.has_backup or self._at_risk >= _BACKUP_EVERY:
            self._backed_up, self._at_risk = importer.steps, 0
            if template.back_up():
                self._has_undone = True
                self.printed.start_afresh()
                return importer.streams.resume()

        def look() -> None:
            if not template.busy:
                template.listen(0)
                if self.is_overdue():
                    importer.undo()

        self._tried.add(self._queue.popleft())
        began, loaded = self._pace.now(), set(sys.modules)
        with interrupted_by(look) if self._is_doubtful(record) else nullcontext():
            importer.load(record.name, next(iter(record.changes.values())), record.members)
        template.watch_children()
        self.printed.keep()
        self._at_risk += self._pace.now() - began
        self._saved += 0 if record.late else self._pace.now() - began
        for name in sys.modules.keys() - loaded:
            self._compare(self._log.modules.get(name))

    def _read_log(self) -> None:
        log, uses = self._log, self._importer.history.uses
        unsteady, left = log.unsteady, set(log.left["rank"])
        for record in log.read():
            self._queue.append(record.name)
            self._compare(record)
        unsteady, left = log.unsteady - unsteady, log.left["rank"] - left
        if unsteady or left:
            self._template.end_spares()
            for use in uses.values():
                if use.module in left or any(map(use.may_read, unsteady)):
                    self._go_back_before(use.step.number, f"{use.module} reads a variable that the script sets anew")

    def _compare(self, record: ImportRecord | None) -> None:
        """Makes sure that a module was imported as every rank would have imported it."""
        if record is None or record.name not in self._importer.history.imports:
            return
        self._places.compare(record)
        use = self._importer.history.uses.get(record.name)
        if use is None:
            return
        differing = {name for own in record.changes.values() for name in variables.differing(use.step.changes, own)}
        for variable in filter(use.may_read, differing):
            if record.attempt <= use.step.attempt:
                self._log.leave("spare", [record.name])
            self._go_back_before(use.step.number, f"{record.name} reads {variable}, which the script sets otherwise")

    def _go_back_before(self, step: int, reason: str) -> NoReturn:
        if step > self._backed_up and self._template.has_backup:
            self._template.go_back()
        self._template.send("Spoiled", reason=reason)
        os._exit(0)

    def _undo(self) -> NoReturn:
        self._go_back_before(self._importer.steps, "its backup has died")

    def _refused(self, to: str, module: str, reason: str) -> None:
        if to == "rank":
            self._template.send("LeftOut", module=module, reason=reason)
