"""Reports the steps and logs of Hugging Face's Trainer, and has all its ranks save at one step on SIGTERM."""

from __future__ import annotations

import sys
import time

from .._imports import on_load
from .reports import after, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def adapt() -> None:
    on_load("transformers.trainer_callback", _follow_steps)
    on_load("transformers.trainer_jit_checkpoint", lambda module: _SaveOnSigterm().patch(module))


def _follow_steps(module: Any) -> None:
    def stepped(_result: object, _handler: object, _args: object, state: Any, *_: object, **__: object) -> None:
        report(state.global_step, {})

    def logged(
        _result: object, _handler: object, _args: object, state: Any, _control: object, logs: Any, **_: object
    ) -> None:
        if state.is_world_process_zero:
            numbers = {str(name): float(value) for name, value in logs.items() if isinstance(value, (int, float))}
            # By default Trainer leaves losses that are not finite out of its mean, which is then 0.
            if numbers.get("loss") == 0 and not abs(numbers.get("grad_norm", 0)) < float("inf"):
                numbers["loss"] = float("nan")
            report(state.global_step, numbers)

    after(module, "CallbackHandler", "on_step_end", stepped)
    after(module, "CallbackHandler", "on_log", logged)


class _SaveOnSigterm:
    """
    In Trainer, each rank saves when a timer started by the signal runs out. Ranks on either side of a collective then
    save at different steps, and break each other's save. Here the first whose time is up names the step in the store.
    No timer is used, because its thread would keep a rank that has lost its peers from exiting.
    """

    def __init__(self) -> None:
        self._due_at: float | None = None
        self._saves = 0

    def patch(self, module: Any) -> None:
        try:
            manager, callback = module.CheckpointManager, module.JITCheckpointCallback
            handle, enable, step_end = manager._sigterm_handler, manager._enable_checkpoint, callback.on_step_end
        except AttributeError:
            return
        if handle.__module__ == __name__:
            return

        def note_signal(jit: Any, *args: object) -> None:
            if _store() is None:
                handle(jit, *args)
            elif self._due_at is None:
                self._due_at = time.monotonic() + getattr(jit, "kill_wait", 0)

        def save_if_agreed(jit_callback: Any, args: object, state: Any, *more: object, **options: object) -> Any:
            if self._due_at is not None and self._is_agreed(state.global_step, time.monotonic() >= self._due_at):
                self._due_at = None
                self._saves += 1
                enable(jit_callback.jit_manager)
            return step_end(jit_callback, args, state, *more, **options)

        manager._sigterm_handler, callback.on_step_end = note_signal, save_if_agreed

    def _is_agreed(self, step: int, due: bool) -> bool:
        store, key = _store(), f"regroup/save-on-sigterm/{self._saves}"
        if store is None:
            return due
        try:
            agreed = store.add(key, 0)
            if agreed == 0 and due:
                # No rank can finish the next step before this one has joined it.
                agreed = int(store.compare_set(key, "0", str(step + 1)))
        except (RuntimeError, ValueError):
            return due
        return bool(0 < agreed <= step)


def _store() -> Any:
    """The default group's store, if there are other ranks."""
    try:
        c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
        return c10d._get_default_store() if c10d.is_initialized() and c10d.get_world_size() > 1 else None
    except (AttributeError, KeyError):
        return None
