"""
Snapshots Lightning just before it fetches a batch.

Its own way to resume skips no batches, and has a case for each place at which it saves. So a resumed `fit` begins the
epoch as a fresh one does, and is moved to the snapshot's place before the first batch.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._snapshots import generators
from .._snapshots.state import State, refusing_another_model
from .._snapshots.stored import Stored
from .loop import Loop, checkpoint_to_take, declines, is_within, of_this_run, replacing

_CALL = "Lightning's fit"


def _obstacle(package: Any, trainer: Any, model: Any) -> str | None:
    if not is_within(package.__version__, (2, 6), 3):
        return f"it does not know Lightning {package.__version__}"
    if type(trainer.strategy) not in (package.strategies.DDPStrategy, package.strategies.SingleDeviceStrategy):
        return f"it knows only DDP, and this is {type(trainer.strategy).__name__}"
    if any(
        isinstance(each, (package.callbacks.LearningRateFinder, package.callbacks.BatchSizeFinder))
        for each in trainer.callbacks
    ):
        return "this is a run of the tuner"
    takes_iterator = "dataloader_iter" in inspect.signature(model.training_step).parameters
    return "training_step fetches its own batches" if takes_iterator else None


def _newer_checkpoint(trainer: Any, asked: object, weights_only: bool | None, step: int) -> str | None:
    """The newest of the one that the script asks for and those that this run has saved, if it is past `step`."""

    def step_of(path: Path) -> int:
        try:
            saved = sys.modules["torch"].load(path, map_location="cpu", mmap=True, weights_only=weights_only)
            return int(saved["global_step"]) if "optimizer_states" in saved else -1
        except Exception:
            # A kill may have left it unfinished.
            return -1

    folders = {Path(each.dirpath) for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)}
    # By default, each start has a new version of the logs, with the checkpoints inside.
    versions = [
        each
        for it in folders
        if it.parent.name.startswith("version_")
        for each in it.parent.parent.glob(f"*/{it.name}")
    ]
    saved = of_this_run(file for folder in {*folders, *versions} for file in folder.glob("*.ckpt"))
    found = [(step_of(each), each) for each in (*([Path(str(asked))] if asked else []), *saved[:3])]
    newest, path = max(found, default=(-1, None))
    return str(path) if newest > step else None


class _Skipping:
    """A batch sampler whose first pass leaves out some batches, so that they need not be loaded."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from itertools.islice(self._sampler, count, None)


class _State(State):
    def __init__(self, trainer: Any, place: Callable[[], dict[str, Any]]) -> None:
        optimizers = {f"optimizer {number}": each for number, each in enumerate(trainer.optimizers)}
        super().__init__({"model": trainer.strategy.model, **optimizers})
        self._trainer, self._place = trainer, place

    def entries(self) -> dict[str, Any]:
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(False)
        # They are not needed, and need not pickle.
        kept = {key: value for key, value in checkpoint.items() if not key.endswith("hyper_parameters")}
        return {"checkpoint": kept, ".lightning": self._place()}


class _Fitting(Loop):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer, self._fit_loop = trainer, trainer.fit_loop
        self._advance = trainer.fit_loop.epoch_loop.advance
        self._has_begun = False
        self._checkpoint: dict[str, Any] | None = None
        #: The generators before the epoch's iterator was made, and before its first batch. They decide the shuffle.
        self._epoch: dict[str, Any] = {}

    def _loaders(self) -> list[Any]:
        return list(self._fit_loop._combined_loader.flattened)

    def _own_generators(self) -> list[Any]:
        owners = (owner for loader in self._loaders() for owner in (loader, getattr(loader, "sampler", None)))
        return [each for owner in owners if (each := getattr(owner, "generator", None)) is not None]

    def note_iterator(self) -> None:
        self._epoch = {"iterator": generators.capture(), "own": [each.get_state() for each in self._own_generators()]}

    def _place(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "metrics": dict(self._trainer.callback_metrics)}

    def resume(self, stored: Stored, stack: contextlib.ExitStack) -> None:
        connector = self._trainer._checkpoint_connector
        with self.session.restoring():
            self._checkpoint = connector._loaded_checkpoint = stored.read("checkpoint", self.rank % stored.world_size)
        stack.enter_context(replacing(connector, "restore_loops", self._restore_loops))

    def keep_weights(self) -> None:
        """The checkpoint's `state_dict` may be an average, which a callback has since replaced in the model."""
        assert self._checkpoint is not None
        self._checkpoint["state_dict"] = copy.deepcopy(self._trainer.lightning_module.state_dict())

    def _restore_loops(self) -> None:
        assert self._checkpoint is not None
        fit_loop, epoch_loop = self._fit_loop, self._fit_loop.epoch_loop
        fit_loop.load_state_dict(self._checkpoint["loops"]["fit_loop"])
        inner = (epoch_loop.val_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization)
        # This clears the marks of a restart.
        for loop in (fit_loop, epoch_loop, *inner):
            loop.on_iteration_done()

    def _move_to_place(self, stored: Stored, checkpoint: dict[str, Any], fetcher: Any) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        # The hooks of the epoch's start have run for a second time, and may have changed any of this.
        with replacing(connector, "_loaded_checkpoint", checkpoint):
            trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
            connector.restore_training_state()
        place = stored.read(".lightning", self.rank % stored.world_size)
        trainer.callback_metrics.update(place["metrics"])
        for callback in trainer.checkpoint_callbacks:
            callback._last_global_step_saved = trainer.global_step

        done = self._fit_loop.epoch_loop.batch_progress.current
        if stored.world_size != self.world_size:
            count = min(done.completed * stored.world_size // self.world_size, trainer.num_training_batches - 1)
            done.ready = done.started = done.processed = done.completed = (
                count - count % trainer.accumulate_grad_batches
            )
        is_known = self.rank < stored.world_size
        self._skip(
            fetcher, done.completed, place["epoch"] if is_known else {}, checkpoint["loops"]["fit_loop"]["state_dict"]
        )
        if is_known:
            generators.restore(stored.read(".generators", self.rank))

    def _skip(self, fetcher: Any, count: int, epoch: dict[str, Any], loop_state: dict[str, Any]) -> None:
        loaders, data = self._loaders(), sys.modules["torch"].utils.data
        if epoch:
            generators.restore(epoch["iterator"])
            for generator, state in zip(self._own_generators(), epoch["own"]):
                generator.set_state(state)
        states = (
            loop_state.get("combined_loader", []) if self.stored and self.stored.world_size == self.world_size else []
        )
        is_stateful = len(states) == len(loaders)
        [loader, *others] = loaders
        has_indices = isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)
        # One batch is really loaded, since the shuffle may be drawn only then.
        unloaded = max(0, count - 1) if has_indices and not others and loader.batch_sampler is not None else 0
        if is_stateful:
            self._fit_loop._combined_loader._load_state_dicts(states)
            unloaded = count
            iter(fetcher)
        elif has_indices and not others and loader.batch_sampler is not None:
            sampler = loader.batch_sampler
            vars(loader)["batch_sampler"] = skipping = _Skipping(sampler, unloaded)
            # Persistent workers are started once, and that draws from torch's generator.
            if self._trainer.current_epoch == 0:
                loader._iterator = None
            elif loader._iterator is not None:
                loader._iterator._index_sampler = skipping
            iter(fetcher)
            vars(loader)["batch_sampler"] = sampler
        else:
            iter(fetcher)
        if "first" in epoch:
            generators.restore(epoch["first"])
        fetcher.fetched += unloaded
        for _ in range(count - unloaded):
            next(fetcher)
        self._epoch = epoch or self._epoch

    def advance(self, fetcher: Any) -> Any:
        trainer, stored = self._trainer, self.stored
        if not self._has_begun:
            self._has_begun = True
            state = _State(trainer, self._place)
            if stored is not None:
                state.repeat_first_step(stored)
                if self._checkpoint is not None:
                    self._move_to_place(stored, self._checkpoint, fetcher)
            self._checkpoint = None
            self.session.begin(trainer.global_step, state)
        if "first" not in self._epoch:
            self._epoch["first"] = generators.capture()
        # After its own checkpoint, Lightning may first have a validation to finish.
        if not self._fit_loop.epoch_loop.restarting:
            self.before_step(trainer.global_step)
        return self._advance(fetcher)


def run(package: str, trainer: Any, fit: Callable[..., Any], model: Any, *args: object, **options: object) -> Any:
    if declines(_CALL, _obstacle(sys.modules[package], trainer, model), trainer.world_size):
        return fit(model, *args, **options)
    connector, fetchers = trainer._checkpoint_connector, sys.modules[f"{package}.loops.fetchers"]._DataFetcher
    restore, save, iterate = (
        connector._restore_modules_and_callbacks,
        trainer.strategy.save_checkpoint,
        fetchers.__iter__,
    )
    notify = trainer._signal_connector._sigterm_notifier_fn

    def resume(asked: object = None, weights_only: bool | None = None) -> Any:
        fitting = _Fitting(trainer)
        stack.callback(fitting.session.leave)

        def note_and_iterate(fetcher: object) -> Any:
            if fetcher is trainer.fit_loop._data_fetcher:
                fitting.note_iterator()
            return iterate(fetcher)

        def save_and_note(*args: object, **options: object) -> Any:
            fitting.has_saved = True
            return save(*args, **options)

        def notify_unless_obeyed(*args: object) -> None:
            # Lightning would exit with 0 before the next snapshot, and begin a collective on this rank alone.
            if not fitting.obeys_stops:
                notify(*args)

        stack.enter_context(replacing(trainer._signal_connector, "_sigterm_notifier_fn", notify_unless_obeyed))
        stack.enter_context(replacing(fetchers, "__iter__", note_and_iterate))
        stack.enter_context(replacing(trainer.strategy, "save_checkpoint", save_and_note))
        stack.enter_context(replacing(trainer.fit_loop.epoch_loop, "advance", fitting.advance))
        stored = fitting.stored
        # Only a snapshot resumes exactly, and one in memory is at most a few steps older than any checkpoint.
        if stored is None or not stored.in_memory:
            theirs = checkpoint_to_take(
                lambda: _newer_checkpoint(trainer, asked, weights_only, stored.step if stored else -1)
            )
            if theirs is not None or stored is None:
                return restore(theirs or asked, weights_only)
        fitting.resume(stored, stack)
        with fitting.session.restoring(), refusing_another_model("model", stored):
            restore(None, weights_only)
        return fitting.keep_weights()

    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing(connector, "_restore_modules_and_callbacks", resume))
        return fit(model, *args, **options)
