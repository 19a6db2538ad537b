"""Gives each forked rank random streams of its own, as a new interpreter would have."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Container
from types import ModuleType
from typing import Any

from .._imports import on_load
from .hooks import Hooks

#: A Mersenne Twister is at this position after seeding, until its first draw.
_JUST_SEEDED = 624


def _state(name: str) -> Any:
    """The module's global generator, in a form that compares."""
    module = sys.modules[name]
    if name == "torch":
        return module.default_generator.initial_seed()
    if name == "random":
        return module.getstate()[1]
    state = module.get_state(legacy=False)["state"]
    return (*state["key"].tolist(), state["pos"]) if "key" in state else str(state)


class RandomStreams:
    """A stream that a package seeded as it was imported is the same in every cold rank, and so it stays."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._first: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}
        self._seeded: dict[str, Any] = {}
        #: The generators that packages made for themselves without a seed: those of `random`, by id, and NumPy's.
        self._unseeded: dict[int, Any] = {}
        self._unseeded_bits: list[Any] = []
        #: What NumPy took from the system for generators that have not been found yet.
        self._entropy: list[int] = []
        for name in ("random", "numpy.random", "torch"):
            on_load(name, self._loaded)

    def _loaded(self, module: ModuleType) -> None:
        self._first[module.__name__] = self._latest[module.__name__] = _state(module.__name__)
        if module.__name__ == "random":
            self._hooks.after(module.Random, "seed", self._note_seed)
            self._hooks.after(module.Random, "setstate", lambda _, *args, **__: self._note_seed(_, args[0], a=0))
        elif module.__name__ == "numpy.random":
            maker = sys.modules.get("numpy.random.bit_generator")
            self._hooks.after(maker, "randbits", lambda entropy, *_: self._entropy.append(entropy))

    def _note_seed(self, _: None, generator: object, a: object = None, *__: object, **___: object) -> None:
        if a is None:
            self._unseeded[id(generator)] = generator
        else:
            self._unseeded.pop(id(generator), None)

    def look(self) -> None:
        """Call it after each import."""
        for name, first in self._first.items():
            state = self._latest[name] = _state(name)
            if state != first and (name == "torch" or state[-1] == _JUST_SEEDED):
                self._seeded[name] = state
        if self._entropy:
            kind = sys.modules["numpy.random"].BitGenerator
            for bits in (each for each in gc.get_objects() if issubclass(type(each), kind)):
                entropy = getattr(bits._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy in self._entropy:
                    self._unseeded_bits.append(bits)
            self._entropy.clear()

    def resume(self) -> None:
        """Call it in a fork that takes the template's place, where `random` has reseeded itself."""
        if "random" in self._latest:
            sys.modules["random"].setstate((3, self._latest["random"], None))

    def reseed(self) -> None:
        """Call it in the fork. `random` has reseeded itself by then."""
        if "random" in self._seeded:
            sys.modules["random"].setstate((3, self._seeded["random"], None))
        _reseed(but=self._seeded)
        for generator in list(self._unseeded.values()):
            sys.modules["random"].Random.seed(generator)
        for bits in self._unseeded_bits:
            bits.__init__()
        process = sys.modules.get("multiprocessing.process")
        if process is not None:
            process.current_process().authkey = os.urandom(32)


def reseed_after_fork() -> None:
    """For a fork of a process that was not watched, where seeding has to be told by its traces."""
    seeded = []
    # torch's own seeds have 64 bits, and people's have 32 at most.
    if "torch" in sys.modules and _state("torch") < 2**32:
        seeded.append("torch")
    if "numpy.random" in sys.modules and sys.modules["numpy.random"].mtrand._rand._bit_generator._seed_seq is None:
        seeded.append("numpy.random")
    _reseed(but=seeded)


def _reseed(but: Container[str]) -> None:
    if "numpy.random" in sys.modules and "numpy.random" not in but:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules and "torch" not in but:
        # Not `torch.seed()`, which would give the devices' generators the same seed as the CPU's.
        sys.modules["torch"].default_generator.seed()
