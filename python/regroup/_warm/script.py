"""The template of a script: it imports what the ranks' lessons name, as they arrive."""

from __future__ import annotations

import _socket
import os
import sys
import time
from collections import deque
from contextlib import nullcontext
from typing import NoReturn

from .._handling import hook_system_exit
from . import learner, procfs, variables
from .check import Check
from .imports import Importer, Limits
from .lessons import Lesson, Lessons
from .line import Line
from .pace import Pace, interrupted_by
from .places import Places, script_folder
from .printed import Printed
from .template import Contents, Template, never_returning_on_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._wire import Message

#: The seconds of importing that an undone import may take with it.
_BACKUP_EVERY = 0.1
#: A restart waits for imports of doubtful use for as long as the others have saved it, and these seconds more.
_ALLOWANCE = 0.5
#: A look at every file is good for this many seconds. One at those that an installer replaces is never spared.
_FRESH = 1


def hold(address: str) -> Check:
    """Returns only in a new rank, whose script should then run."""
    with never_returning_on_error():
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        channel.connect(address)
        # It empties the cache of types, which in a fork would copy a thousand pages.
        hook_system_exit()
        packages = _Packages()
        order = Template(channel, packages).serve()
        sys.argv[len(sys.argv) - len(order["args"]) :] = order["args"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[1:] = order["command"][1:]
        packages.printed.replay()
        packages.check.take_order(order)
        return packages.check


class _Packages(Contents):
    def begin(self, template: Template, prepare: Message) -> None:
        self._template = template
        self._own_variables, self._fleeting = set(prepare["own"]), set(prepare["fleeting"])
        self._lessons = Lessons(prepare["lessons"], int(os.environ["REGROUP_ATTEMPT"]))
        self._queue: deque[str] = deque()
        self._tried: set[str] = set()
        self._places = Places(self._lessons)
        self._pace = Pace(self._lessons.path, lambda time: template.listen(0 if template.hurried else time))
        limits = Limits(self._own_variables, self._fleeting, self._pace.keep, self._refused, self._undo)
        self._importer = Importer(self._lessons, script_folder(), limits)
        self.printed = Printed(self._lessons.path)
        #: The importer's last step that the backup has, and the time of the steps since.
        self._backed_up, self._at_risk = 0, 0.0
        self._has_undone = False
        #: Its last step before it last made ready for forks.
        self._tidied = 0
        self._saved = 0.0
        self._looked_at = float("-inf")
        if prepare["guess"]:
            from .guess import likely_imports

            for lesson in likely_imports():
                self._lessons.modules.setdefault(lesson.name, lesson)
                self._queue.append(lesson.name)

    def work(self) -> bool:
        self._study()
        while self._queue:
            lesson = self._lessons.modules[self._queue[0]]
            if not self._is_due(lesson):
                self._queue.popleft()
            elif self._lessons.is_left(lesson.name, "spare"):
                self._queue.popleft()
                self.has_more = True
                self._template.dismiss_spares()
            elif self._is_doubtful(lesson) and self.is_overdue():
                return False
            else:
                self._load(lesson)
                return True
        return False

    def foresee(self) -> None:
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

    def forked(self, line: Line, slot: int | None) -> None:
        importer = self._importer
        importer.streams.part()
        importer.installs.folders.close()
        if slot is not None:
            self._import_in_spare(line, slot)
        importer.finish()
        # The user's folders may have changed by the time that this is a rank.
        for folder, finder in list(sys.path_importer_cache.items()):
            if finder is None or not learner.is_installed(folder + os.sep):
                del sys.path_importer_cache[folder]
        self.check = Check(importer.reach())

    def prepared(self, told: Message) -> None:
        self._importer.installs.take_over(told["installs"])
        self._importer.sought.update(told["sought"])

    def _import_in_spare(self, line: Line, slot: int) -> None:
        def end() -> NoReturn:
            os._exit(0)

        importer, inherited = self._importer, self._importer.steps
        pace = Pace(self._lessons.path, line.has_news)
        importer.go_on_in_spare(Limits(set(), self._fleeting, pace.keep, lambda *_: None, end))
        self.printed.start_afresh()
        varying: set[str] = set()
        for lesson in self._lessons.modules.values():
            changes = lesson.for_slot(slot)
            if changes is not None and self._is_due(lesson) and self._lessons.is_left(lesson.name, "spare"):
                importer.load(lesson.name, changes, lesson.members)
                self.printed.keep()
                varying.update(*(variables.differing(changes, other) for other in lesson.changes.values()))
        uses = [use for use in importer.history.uses.values() if use.step.number > inherited]
        read = [variable for variable in self._own_variables if any(use.may_read(variable) for use in uses)]
        # What the ranks set differently, they are likely to have made from their rank, which a resize may change.
        read += ["RANK"] if any(use.may_read(variable) for use in uses for variable in varying) else []
        importer.reach()
        line.send({"read": read, "installs": importer.installs.hand_over(), "sought": [*importer.sought]})

    def _is_due(self, lesson: Lesson) -> bool:
        name = lesson.name
        # One that is known but not loaded has failed to load, as optional parts of packages do.
        is_known = name in sys.modules or name in self._importer.history.imports
        if name in self._tried or (is_known and not lesson.members) or self._lessons.is_left(name, "rank"):
            return False
        return self._places.agree(lesson)

    def _is_doubtful(self, lesson: Lesson) -> bool:
        """Whether a restart may gain nothing from it: it is not needed at once, or it may have to be undone."""
        return lesson.late or self._has_undone

    def is_overdue(self) -> bool:
        return self._template.waited > self._saved + _ALLOWANCE

    def _load(self, lesson: Lesson) -> None:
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
        with interrupted_by(look) if self._is_doubtful(lesson) else nullcontext():
            importer.load(lesson.name, next(iter(lesson.changes.values())), lesson.members)
        template.watch_children()
        self.printed.keep()
        self._at_risk += self._pace.now() - began
        self._saved += 0 if lesson.late else self._pace.now() - began
        for name in sys.modules.keys() - loaded:
            self._compare(self._lessons.modules.get(name))

    def _study(self) -> None:
        lessons, uses = self._lessons, self._importer.history.uses
        unsteady, left = lessons.unsteady, set(lessons.left["rank"])
        for lesson in lessons.read():
            self._queue.append(lesson.name)
            self._compare(lesson)
        unsteady, left = lessons.unsteady - unsteady, lessons.left["rank"] - left
        if unsteady or left:
            self._template.dismiss_spares()
            for use in uses.values():
                if use.module in left or any(map(use.may_read, unsteady)):
                    self._go_back_before(use.step.number, f"{use.module} reads a variable that the script sets anew")

    def _compare(self, lesson: Lesson | None) -> None:
        """Makes sure that a module was imported as every rank would have imported it."""
        if lesson is None or lesson.name not in self._importer.history.imports:
            return
        self._places.compare(lesson)
        use = self._importer.history.uses.get(lesson.name)
        if use is None:
            return
        differing = {name for own in lesson.changes.values() for name in variables.differing(use.step.changes, own)}
        for variable in filter(use.may_read, differing):
            if lesson.attempt <= use.step.attempt:
                self._lessons.leave("spare", [lesson.name])
            self._go_back_before(use.step.number, f"{lesson.name} reads {variable}, which the script sets otherwise")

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
