"""Gives each forked rank random streams of its own, as a new interpreter would have."""

from __future__ import annotations

import os
import sys
from collections.abc import Container
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

GENERATORS = ("random", "numpy.random", "torch")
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


class Streams:
    """A stream that a package seeded as it was imported is the same in every cold rank, and so it stays."""

    def __init__(self) -> None:
        self._first: dict[str, Any] = {}
        self._seeded: dict[str, Any] = {}

    def follow(self, spec: ModuleSpec) -> None:
        """Notes the state of one of `GENERATORS` as soon as it has loaded, before its importer can seed it."""
        loader: Any = spec.loader
        if not isinstance(loader, SourceFileLoader):
            return

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            self._first[spec.name] = _state(spec.name)

        vars(loader)["exec_module"] = exec_module

    def look(self) -> None:
        """Call it after each import."""
        for name, first in self._first.items():
            state = _state(name)
            if state != first and (name == "torch" or state[-1] == _JUST_SEEDED):
                self._seeded[name] = state

    def part(self) -> None:
        """Call it in the fork. `random` has reseeded itself by then."""
        if "random" in self._seeded:
            sys.modules["random"].setstate((3, self._seeded["random"], None))
        _reseed(but=self._seeded)
        process = sys.modules.get("multiprocessing.process")
        if process is not None:
            process.current_process().authkey = os.urandom(32)


def part_from_caller() -> None:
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
