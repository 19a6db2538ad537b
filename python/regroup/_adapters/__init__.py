"""Small changes to torch and to frameworks, by which an unchanged script works under Regroup."""

from __future__ import annotations

import atexit

from .. import _loader, _resume, _teardown
from . import gloo, launchers, lightning, recorder, store, trainer


def start() -> None:
    """Called in every Python process of a rank, before its script. Each change waits for its module to be loaded."""
    store.adapt()
    recorder.adapt()
    launchers.adapt()
    atexit.register(gloo.wait_until_idle)
    _teardown.start(lightning.is_inert)
    _loader.shield_loaders()
    trainer.adapt()
    lightning.adapt()
    _resume.adapt()
