"""`--auto-resume`: snapshots for unchanged Trainer and Lightning scripts. Nothing more is loaded until one trains."""

from __future__ import annotations

import os
import sys

from .. import _probe
from .._imports import on_load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: Set under `--auto-resume`, to the run folder if there is one.
RUN_FOLDER = "REGROUP_RESUMED_RUN"

_has_met_framework = False


def adapt() -> None:
    if RUN_FOLDER in os.environ:
        on_load("transformers.trainer", _wrap_trainer)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            on_load(f"{package}.trainer.trainer", _wrap_lightning)
        on_load("torch.optim.optimizer", _expect_framework)


def warn(message: str) -> None:
    link = _probe.link()
    if link is not None:
        link.send("SnapshotWarning", message=f"--auto-resume {message}"[:1000])


def _wrap(owner: Any, name: str, adapter: str, prefix: str) -> None:
    """Hands the method's calls to `run` in the adapter's module."""
    import functools

    method = getattr(owner, name, None)
    if method is None or getattr(method, "resumed_by_regroup", False):
        return

    @functools.wraps(method)
    def resumed(self: Any, *args: Any, **options: Any) -> Any:
        global _has_met_framework
        _has_met_framework = True
        if _probe.link() is None:
            return method(self, *args, **options)
        run = __import__(adapter, globals(), None, ["run"], 1).run
        return run(prefix, self, functools.partial(method, self), *args, **options)

    vars(resumed)["resumed_by_regroup"] = True
    setattr(owner, name, resumed)


def _wrap_trainer(module: Any) -> None:
    _wrap(getattr(module, "Trainer", None), "train", "trainer", "transformers")


def _wrap_lightning(module: Any) -> None:
    _wrap(getattr(module, "Trainer", None), "fit", "lightning", module.__name__.removesuffix(".trainer.trainer"))


def _expect_framework(module: Any) -> None:
    """A loop of the script's own shows at its first optimizer step."""
    is_checked = False

    def check(*_: object) -> None:
        nonlocal is_checked
        if is_checked:
            return
        is_checked = True
        session = sys.modules.get("regroup._snapshots.session")
        if not _has_met_framework and not (session and session.has_begun()):
            warn("does nothing for a script that trains without Trainer or Lightning: use regroup.steps in its loop")

    if hasattr(module, "register_optimizer_step_pre_hook"):
        module.register_optimizer_step_pre_hook(check)
