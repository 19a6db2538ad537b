"""Hugging Face's Trainer and Lightning, and the loaders and exits of any script."""

from __future__ import annotations

from .. import _loader, _teardown
from .._imports import on_load
from . import lightning
from .reports import after, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def adapt() -> None:
    _teardown.start(lightning.is_inert)
    _loader.shield_loaders()
    on_load("transformers.trainer_callback", _follow_trainer)
    lightning.adapt()


def _follow_trainer(module: Any) -> None:
    def stepped(_result: object, _handler: object, _args: object, state: Any, *_: object, **__: object) -> None:
        report(state.global_step, {})

    def logged(
        _result: object, _handler: object, _args: object, state: Any, _control: object, logs: Any, **_: object
    ) -> None:
        if state.is_world_process_zero:
            numbers = {str(name): float(value) for name, value in logs.items() if isinstance(value, (int, float))}
            report(state.global_step, numbers)

    after(module, "CallbackHandler", "on_step_end", stepped)
    after(module, "CallbackHandler", "on_log", logged)
