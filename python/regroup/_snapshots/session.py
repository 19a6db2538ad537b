"""A rank's side of the snapshot protocol in docs/protocol.md. The supervisor plans, and the rank obeys."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._checkpoint import check_shared, save
from .._errors import RegroupError
from .._stop import should_stop
from . import buffers
from .buffers import Buffer
from .copier import Copier
from .image import make_image, size_of
from .state import State
from .stored import Part, Refusal, Stored

if TYPE_CHECKING:
    from .._link import Link
    from .._wire import Message

#: The exit status of a process that SIGTERM has ended.
_STOPPED = 143
#: More steps than gradients are accumulated for.
_MANY_STEPS = 1000
_has_begun = False


def has_begun() -> bool:
    return _has_begun


class Session:
    _state: State

    def __init__(self, link: Link) -> None:
        global _has_begun
        if _has_begun:
            raise RegroupError(
                "a script has one loop of regroup.steps: count all its epochs in it", "CollectiveUsageError"
            )
        _has_begun = True
        self._link = link
        self._pid = os.getpid()
        self._changed = threading.Condition()
        #: The plan that is not yet carried out.
        self._plan: Message | None = None
        self._is_over = False
        self._serial = 0
        #: The step at which the next plan must be here.
        self._until = 0
        self._is_first = True
        #: How many steps in a row have begun with gradients that no optimizer had used.
        self._accumulated = 0
        self._reading = contextlib.ExitStack()
        self._copier = Copier()
        #: The step and the time at the end of the last snapshot, and the time spent since in waiting for a plan.
        self._last = (0, 0.0)
        self._waited = 0.0
        for tag in ("SnapshotPlan", "SnapshotsOver", "Teardown"):
            link.on(tag, self._hear)

    def _hear(self, message: Message) -> None:
        with self._changed:
            if message["_tag"] == "SnapshotPlan":
                self._plan = message
            self._is_over |= message["_tag"] == "SnapshotsOver"
            self._changed.notify_all()

    def find(self) -> Stored | None:
        """Waits for every rank, and gives the snapshot to go on from. It can be read until `begin`."""
        link = self._link
        try:
            scratch = self._reading.enter_context(contextlib.closing(Buffer()))
            os.listdir(f"/proc/{link.supervisor_pid()}/fd")
            request: dict[str, object] = {"scratch": scratch.descriptor()}
        except (OSError, AttributeError) as error:
            request = {"obstacle": f"rank {link.rank} cannot share memory with the supervisor ({error})"}
        answer = link.ask(lambda message: message["_tag"] == "SnapshotFound", "FindSnapshot", **request)
        check_shared(link, answer.get("witness"))
        found = answer["snapshot"]
        if found is None:
            return None
        # What fails from here on is no fault of a warm start.
        link.ready()
        parts = [Part(it["name"], it["size"], it["file"]["path"], it["file"]["offset"]) for it in found["parts"]]
        return self._reading.enter_context(Stored(found["step"], found["worldSize"], parts, found["inMemory"]))

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """A `Refusal` in the block ends the job."""
        try:
            yield
        except Refusal as refusal:
            self._link.ask(lambda _: False, "RefuseSnapshot", reason=refusal.reason, remedy=refusal.remedy)

    def begin(self, step: int, state: State) -> None:
        """Waits until every rank has restored its state."""
        self._reading.close()
        self._state = state
        self._link.ready()
        self._link.ask(lambda message: message["_tag"] in ("SnapshotPlan", "SnapshotsOver"), "BeginSteps", step=step)
        self._last = (step, time.perf_counter())
        state.start()

    def report(self, step: int) -> None:
        self._link.step = step
        self._link.report({}, step=step)

    def before_step(self, step: int, at_once: bool = False) -> None:
        """
        Takes a snapshot if one is due, and leaves if the job is to stop. `at_once` asks for one, and waits until it is
        held. All ranks must call this with the same values.
        """
        is_first, self._is_first = self._is_first, False
        # Gradients that are being accumulated are in no snapshot.
        if self._is_accumulating() and not is_first:
            self._accumulated += 1
            if self._accumulated == _MANY_STEPS:
                self.warn(f"snapshots and stops wait for an optimizer's step, and none was seen in {_MANY_STEPS} steps")
            return
        self._accumulated = 0
        if should_stop():
            self.save_last(step)
            raise SystemExit(_STOPPED)
        if is_first:
            self._copier.learn(self._state.trained())
        while (plan := self._next_plan(at_once or step >= self._until)) and (at_once or step >= plan["step"]):
            self._take(plan, step, last=False)
            if at_once and plan["gap"] > 0:
                self._next_plan(wait=True)
                self._last, self._waited = (step, time.perf_counter()), 0
                return

    def save_last(self, step: int) -> None:
        """Returns once the state is on disk."""
        while plan := self._next_plan(wait=True):
            self._take(plan, step, last=True)

    def leave(self) -> None:
        # A fork of the rank may collect the loop's generator.
        if os.getpid() == self._pid:
            self._reading.close()
            self._copier.close()
            self._link.step = None
            self._link.send("LeaveSteps")

    def warn(self, message: str) -> None:
        self._link.send("SnapshotWarning", message=message)

    def _is_accumulating(self) -> bool:
        copier = self._copier
        stepped, copier.stepped = copier.stepped, False
        if stepped:
            return False
        copier.wait()
        # Not every update passes the hook: in torch 2.1, `torch.compile` takes it off all optimizers.
        return (copier.has_fence or not self._state.was_updated()) and self._state.has_gradients()

    def _next_plan(self, wait: bool) -> Message | None:
        link = self._link
        if wait and self._plan is None and not self._is_over:
            self._copier.wait()
            began_at = time.perf_counter()
            link.before_asking()
            link.send("AwaitSnapshotPlan", serial=self._serial + 1)
            with self._changed:
                while self._plan is None and not self._is_over:
                    if link.ended is not None:
                        raise RegroupError(f"the collective was aborted: {link.ended}")
                    self._changed.wait(0.1)
            self._waited += time.perf_counter() - began_at
        return None if self._is_over else self._plan

    def _take(self, plan: Message, step: int, last: bool) -> None:
        self._copier.wait()
        began_at = time.perf_counter()
        self._plan, self._serial, self._until = None, plan["serial"], step + plan["gap"]
        link, state, cut = self._link, self._state, plan["slice"]
        image = make_image(state.capture(), state.replicated() if plan["sharing"] else {}, cut, self._copier.extents)
        files = {f"rank-{link.rank}.bin": image.own, f"shared-{cut['index']}-of-{cut['of']}.bin": image.shared}
        taken: dict[str, object] = {"serial": plan["serial"], "step": step, "last": last, "waited": 1000 * self._waited}
        taken.update(fingerprint=image.fingerprint, metrics=dict(link.metrics))
        if step > self._last[0]:
            taken["stepTime"] = 1000 * (began_at - self._last[1] - self._waited) / (step - self._last[0])

        def done(fields: dict[str, Any]) -> None:
            descriptor, parts, offset = fields.pop("descriptor", None), [], 0
            for name, segments in files.items():
                source = {} if descriptor is None else {"source": {**descriptor, "offset": offset}}
                parts.append({"name": name, "size": size_of(segments), **source})
                offset += size_of(segments)
            link.send("SnapshotTaken", **taken, **fields, parts=parts)

        try:
            if plan["to"] == "memory":
                self._copier.start(image, state.trained(), plan, began_at, done)
            elif plan["to"] == "disk":
                self._copier.release(plan["kept"])
                with contextlib.contextmanager(save)(
                    link, step=step, metrics=taken["metrics"], snapshot=True
                ) as folder:
                    for name, segments in files.items():
                        with open(folder / name, "wb") as file:
                            buffers.write(file.fileno(), buffers.place(segments))
                done({"cost": 1000 * (time.perf_counter() - began_at)})
            else:
                done({})
        except (OSError, RegroupError) as error:
            if link.ended is not None:
                raise
            done({"failure": str(error)})
        self._last, self._waited = (step, time.perf_counter()), 0
