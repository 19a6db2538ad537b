"""The state of random generators: the process's own, and those that a script names."""

from __future__ import annotations

import random
import sys
from typing import Any


def _devices() -> dict[str, Any]:
    """torch's modules for the accelerators that this process has opened."""
    modules = {name: getattr(sys.modules.get("torch"), name, None) for name in ("cuda", "npu", "xpu")}
    return {name: module for name, module in modules.items() if module is not None and module.is_initialized()}


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate()}
    if "numpy.random" in sys.modules:
        state["numpy"] = sys.modules["numpy.random"].get_state(legacy=False)
    if "torch" in sys.modules:
        state["torch"] = sys.modules["torch"].get_rng_state()
    return {**state, **{name: device.get_rng_state() for name, device in _devices().items()}}


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    if "numpy" in state:
        __import__("numpy.random").random.set_state(state["numpy"])
    if "torch" in state:
        __import__("torch").set_rng_state(state["torch"])
    for name, device in _devices().items():
        if name in state:
            device.set_rng_state(state[name])


class Named:
    """Gives a generator of Python, NumPy or torch the two methods of any other state."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @staticmethod
    def fits(value: object) -> bool:
        return isinstance(value, random.Random) or hasattr(value, "bit_generator") or hasattr(value, "set_state")

    def state_dict(self) -> Any:
        own = self._generator
        if isinstance(own, random.Random):
            return own.getstate()
        return own.bit_generator.state if hasattr(own, "bit_generator") else own.get_state()

    def load_state_dict(self, state: Any) -> None:
        own = self._generator
        if isinstance(own, random.Random):
            own.setstate(state)
        elif hasattr(own, "bit_generator"):
            own.bit_generator.state = state
        else:
            own.set_state(state)
