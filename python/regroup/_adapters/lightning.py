"""Reports Lightning's steps and loss, and keeps its handler of SIGTERM from deadlocking."""

from __future__ import annotations

import sys

from .._imports import on_load
from .reports import after, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
#: Reading the loss waits for its device, so it is read once in this many steps.
_LOSS_EVERY = 10


def adapt() -> None:
    for package in _PACKAGES:
        _StepReports(package)
        _DeferredSigterm(package)


def is_inert(handler: Any) -> bool:
    """Whether this is Lightning's SIGTERM handler and no hook acts on the exception, which is all that it causes."""
    try:
        connectors = [each.__self__ for each in handler.signal_handlers]
        if any(type(each).__name__ != "_SignalConnector" for each in connectors):
            return False
        trainer = connectors[0].trainer
        return not any(
            _acts_on_exception(each) for each in (*trainer.callbacks, trainer.datamodule) if each is not None
        )
    except (AttributeError, LookupError, TypeError):
        return False


def _acts_on_exception(listener: Any) -> bool:
    idle = ("Callback", "LightningDataModule", "RichProgressBar", "ModelCheckpoint")
    hook = listener.on_exception
    stock = hook.__module__.startswith(_PACKAGES) and hook.__qualname__.partition(".")[0] in idle
    return not stock or bool(getattr(listener, "save_on_exception", False))


class _DeferredSigterm:
    """
    Defers SIGTERM to the start of the next batch, where Lightning broadcasts rank 0's flag anyway.

    Some versions broadcast from inside the handler. That deadlocks if another rank is in a collective just then, and
    the save is lost.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._pending = False
        on_load(f"{package}.trainer.trainer", self._defer)

    def _defer(self, trainer_module: Any) -> None:
        loops = sys.modules.get(f"{self._package}.loops.training_epoch_loop")
        try:
            loop, stop = vars(loops)["_TrainingEpochLoop"], vars(loops)["SIGTERMException"]
            connector = trainer_module._SignalConnector
            broadcast, notify = loop._broadcast_sigterm_tensor, connector._sigterm_notifier_fn
        except (AttributeError, KeyError, TypeError):
            return
        if notify.__module__ == __name__:
            return

        def notify_later(signals: Any, *args: object) -> None:
            trainer = signals.trainer
            dist = sys.modules["torch"].distributed
            fitting = trainer.state.fn == "fit"
            if not (fitting and trainer.world_size > 1 and dist.is_available() and dist.is_initialized()):
                notify(signals, *args)
            elif not self._pending and not signals.received_sigterm:
                self._pending = True
                if trainer.strategy.launcher is not None:
                    trainer.strategy.launcher.kill(args[0])

        def agree(epoch: Any) -> None:
            signals = epoch.trainer._signal_connector
            if signals.received_sigterm:
                broadcast(epoch)
                return
            signals.received_sigterm = self._pending
            try:
                broadcast(epoch)
                signals.received_sigterm = False
            except stop:
                # The script's hooks see the flag during this batch, and at its end Lightning raises on every rank.
                signals.received_sigterm = True
                self._pending = False

        connector._sigterm_notifier_fn, loop._broadcast_sigterm_tensor = notify_later, agree


class _StepReports:
    """Reports steps and loss. It wraps only methods that call none of the script's code, to stay out of tracebacks."""

    def __init__(self, package: str) -> None:
        self._loss: Any = None
        self._step: int | None = None
        self._read_at: int | None = None
        self._after_method(f"{package}.loops.optimization.automatic", "ClosureResult", "asdict", self._computed)
        self._after_method(f"{package}.loops.optimization.manual", "ManualResult", "asdict", self._computed)
        connector = f"{package}.trainer.connectors.logger_connector.logger_connector"
        self._after_method(connector, "_LoggerConnector", "on_batch_end", self._stepped)

    @staticmethod
    def _after_method(module_name: str, owner: str, method: str, action: Callable[..., None]) -> None:
        on_load(module_name, lambda module: after(module, owner, method, action))

    def _computed(self, outputs: Any, _: object) -> None:
        loss = outputs.get("loss")
        self._loss = loss.detach() if hasattr(loss, "detach") else None

    def _stepped(self, _: object, connector: Any) -> None:
        trainer = connector.trainer
        loss, self._loss = self._loss, None
        step = trainer.global_step
        if not trainer.training or step == self._step:
            return
        self._step = step
        due = self._read_at is None or step // _LOSS_EVERY != self._read_at // _LOSS_EVERY
        # XLA would compile and run a graph of its own for the read.
        if due and trainer.is_global_zero and loss is not None and loss.numel() == 1 and loss.device.type != "xla":
            self._read_at = step
            # Lightning has divided the loss by the number of batches that it accumulates.
            report(step, {"loss": float(loss.item()) * trainer.accumulate_grad_batches})
        else:
            report(step, {})
