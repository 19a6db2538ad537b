"""
Snapshots Hugging Face's Trainer just before it fetches a step's batches, and resumes it through its own
`resume_from_checkpoint`, with a folder that holds only `trainer_state.json`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._snapshots import generators
from .._snapshots.state import State
from .._snapshots.stored import Stored
from .loop import Loop, checkpoint_to_take, declines, is_within, of_this_run, replacing

_STATE_FILE = "trainer_state.json"
_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")
_LOOPS = ("_inner_training_loop", "_run_epoch")
#: What the logged loss is the mean of.
_LOSS_FIELDS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")


def _obstacle(transformers: Any, trainer: Any, trial: object) -> str | None:
    base, args = transformers.Trainer, trainer.args
    needed = (*_LOADERS, *_LOOPS, "get_batch_samples", "_save_checkpoint")
    if not is_within(transformers.__version__, (5, 0), 6) or not all(hasattr(base, name) for name in needed):
        return f"it does not know transformers {transformers.__version__}"
    if any(getattr(type(trainer), name) is not getattr(base, name) for name in _LOOPS):
        return f"{type(trainer).__name__} has a training loop of its own"
    mode = trainer.accelerator.distributed_type.value
    if mode not in ("NO", "MULTI_CPU", "MULTI_GPU") or getattr(trainer.accelerator, "parallelism_config", None):
        return f"it knows only DDP, and this is {mode}"
    if isinstance(trainer.train_dataset, sys.modules["torch"].utils.data.IterableDataset):
        return "it cannot find its place again in an iterable dataset"
    if getattr(trainer.model, "is_quantized", False):
        return "a quantized model may not load its own state_dict"
    if trial is not None:
        return "this is a search of hyperparameters"
    return "auto_find_batch_size may start it anew" if args.auto_find_batch_size else None


def _step_of(checkpoint: Path, world_size: int, needs_optimizer: bool, may_be_last: bool) -> int:
    """It is -1 for one that a kill has left unfinished, and for one at which training stopped unless `may_be_last`."""
    names = ["rng_state.pth"] if world_size == 1 else [f"rng_state_{rank}.pth" for rank in range(world_size)]
    has_optimizer = (checkpoint / "optimizer.pt").exists()
    is_whole = all(zipfile.is_zipfile(checkpoint / name) for name in names) if has_optimizer else not needs_optimizer
    try:
        state = json.loads((checkpoint / _STATE_FILE).read_bytes())
        control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {})
        is_last = control.get("args", {}).get("should_training_stop", False)
        return int(state["global_step"]) if is_whole and (may_be_last or not is_last) else -1
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return -1


def _newer_checkpoint(trainer: Any, asked: object, stored: Stored | None) -> str | None:
    """The newest of those that the script asks for or this run has saved, if it is past the snapshot."""
    # Trainer forgets that it had stopped, as it does early, and would train on. From a snapshot it stops again.
    may_be_last = stored is None or not stored.in_memory
    saved = list(Path(trainer.args.output_dir).glob("checkpoint-*"))
    wanted = saved if asked is True else [Path(str(asked))] if asked else []
    found = [
        (_step_of(each, trainer.args.world_size, each not in wanted, may_be_last), each)
        for each in (*wanted, *of_this_run(saved))
    ]
    newest, path = max(found, default=(-1, None))
    return str(path) if newest > (stored.step if stored else -1) else None


def _allow_numbered_cpus() -> None:
    """Trainer resumes several CPU ranks with map_location="cpu:0", which torch.load does not know."""
    register = sys.modules["torch"].serialization.register_package
    register(9, lambda _: None, lambda storage, where: storage if where.startswith("cpu:") else None)


class _State(State):
    def __init__(self, trainer: Any, own: Callable[[], dict[str, Any]]) -> None:
        values = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        scaler = trainer.accelerator.scaler
        super().__init__(values if scaler is None else {**values, "scaler": scaler})
        self._own = own

    def entries(self) -> dict[str, Any]:
        return {**super().entries(), ".trainer": self._own()}


class _Training(Loop):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self._get_batch_samples = trainer.get_batch_samples
        self._state: _State | None = None
        self._has_begun = False
        self._resumed: dict[str, Any] | None = None
        #: The generators before the loader's last fetch. Accelerate fetches one batch ahead.
        self._at_fetch: dict[str, Any] | None = None
        #: What the generators are to be before and after the first fetch of a resumed epoch.
        self._replay: tuple[dict[str, Any], dict[str, Any]] | None = None

    def _exportable(self) -> list[Any]:
        kind = sys.modules["transformers.trainer_callback"].ExportableState
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kind)]

    def _capture(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)},
            "loss": {name: getattr(trainer, name) for name in _LOSS_FIELDS if hasattr(trainer, name)},
            "callbacks": [(type(each).__name__, each.state().get("attributes", {})) for each in self._exportable()],
            "fetch": self._at_fetch,
        }

    def resume(self, stored: Stored, stack: contextlib.ExitStack) -> str:
        """Gives the folder to resume from."""
        trainer = self._trainer
        with self.session.restoring():
            self._resumed = resumed = stored.read(".trainer", self.rank % stored.world_size)
        # The supervisor removes its own folder, even after a kill.
        private = Path(os.environ["REGROUP_SOCKET"]).parent
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="resume-", dir=private))
        type(trainer.state)(**resumed["state"]).save_to_json(f"{folder}/{_STATE_FILE}")
        load = trainer._load_from_checkpoint

        def restore(_: object) -> None:
            self._state = _State(trainer, self._capture)
            with self.session.restoring():
                self._state.restore(stored)

        def load_others(path: str, *args: object, **options: object) -> None:
            if path != folder:
                load(path, *args, **options)

        for name, replacement in zip(_LOADERS, (load_others, restore, lambda _: None, lambda _: None)):
            stack.enter_context(replacing(trainer, name, replacement))
        return folder

    def _begin(self) -> None:
        trainer, stored, resumed = self._trainer, self.stored, self._resumed
        state = self._state or _State(trainer, self._capture)
        if stored is not None and resumed is None:
            state.repeat_first_step(stored)
        if stored is not None and resumed is not None:
            for name, value in resumed["loss"].items():
                # The loop holds on to this tensor.
                if name == "_tr_loss":
                    trainer._tr_loss.copy_(value)
                else:
                    setattr(trainer, name, value)
            for callback, (kind, attributes) in zip(self._exportable(), resumed["callbacks"]):
                vars(callback).update(attributes if type(callback).__name__ == kind else {})
            if self.rank < stored.world_size:
                now = stored.read(".generators", self.rank)
                generators.restore(now)
                self._at_fetch = resumed["fetch"]
                self._replay = None if self._at_fetch is None else (self._at_fetch, now)
        self.session.begin(trainer.state.global_step, state)

    def start_epoch(self) -> None:
        self._at_fetch = None

    def get_batch_samples(self, *args: object, **options: object) -> Any:
        if not self._has_begun:
            self._has_begun = True
            self._begin()
        self.before_step(self._trainer.state.global_step)
        iterators = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
        fetch = iterators.__next__

        def noting_generators(iterator: object) -> Any:
            replay, self._replay = self._replay, None
            if replay:
                generators.restore(replay[0])
            self._at_fetch = generators.capture()
            batch = fetch(iterator)
            if replay:
                generators.restore(replay[1])
            return batch

        with replacing(iterators, "__next__", noting_generators):
            return self._get_batch_samples(*args, **options)


def run(
    package: str,
    trainer: Any,
    train: Callable[..., Any],
    resume_from_checkpoint: object = None,
    trial: object = None,
    *args: object,
    **options: object,
) -> Any:
    if declines("Trainer.train", _obstacle(sys.modules[package], trainer, trial), trainer.args.world_size):
        return train(resume_from_checkpoint, trial, *args, **options)
    training = _Training(trainer)
    stored, save, run_epoch = training.stored, trainer._save_checkpoint, trainer._run_epoch

    def save_and_note(*args: object, **options: object) -> Any:
        training.has_saved = True
        return save(*args, **options)

    def note_and_run_epoch(*args: object, **options: object) -> Any:
        # Resumed at `max_steps`, Trainer would make one step more.
        if trainer.state.global_step >= trainer.state.max_steps > 0:
            trainer.control.should_training_stop = True
            return None
        training.start_epoch()
        return run_epoch(*args, **options)

    with contextlib.ExitStack() as stack:
        stack.callback(training.session.leave)
        theirs = checkpoint_to_take(lambda: _newer_checkpoint(trainer, resume_from_checkpoint, stored))
        if theirs is not None:
            _allow_numbered_cpus()
        source = theirs or (training.resume(stored, stack) if stored else resume_from_checkpoint)
        stack.enter_context(replacing(trainer, "get_batch_samples", training.get_batch_samples))
        stack.enter_context(replacing(trainer, "_save_checkpoint", save_and_note))
        stack.enter_context(replacing(trainer, "_run_epoch", note_and_run_epoch))
        return train(source, trial, *args, **options)
