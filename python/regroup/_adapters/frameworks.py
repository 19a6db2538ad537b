"""Hugging Face's Trainer and Lightning, and the loaders and exits of any script."""

from __future__ import annotations

from .. import _loader, _teardown
from . import lightning, trainer


def adapt() -> None:
    _teardown.start(lightning.is_inert)
    _loader.shield_loaders()
    trainer.adapt()
    lightning.adapt()
