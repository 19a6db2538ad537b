"""What DistributedDataParallel keeps alike on all ranks, and what it learns in its first step."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from . import tensors


def _classes(base: type) -> list[type]:
    return [base, *(each for child in base.__subclasses__() for each in _classes(child))]


def find_wrappers(modules: Sequence[Any]) -> list[Any]:
    """The wrappers of these modules' parameters. A script may name only what is inside one."""
    base = getattr(sys.modules.get("torch.nn.parallel.distributed"), "DistributedDataParallel", None)
    if base is None or not sys.modules["torch"].distributed.is_initialized():
        return []
    order = {id(each): place for place, each in enumerate(p for module in modules for p in module.parameters())}
    found = {id(each): each for module in modules for each in module.modules() if isinstance(each, base)}
    if set(order) - {id(each) for wrapper in found.values() for each in wrapper.parameters()}:
        found = {id(each): each for each in gc.get_referrers(*_classes(base)) if base in type(each).__mro__}
    first = {
        key: min((order[id(p)] for p in each.parameters() if id(p) in order), default=-1) for key, each in found.items()
    }
    return [found[key] for key in sorted(found, key=first.__getitem__) if first[key] >= 0]


def is_stock(optimizer: object) -> bool:
    """Whether it is one of torch's own, perhaps inside Accelerate's wrapper."""
    return type(getattr(optimizer, "optimizer", optimizer)).__module__.startswith("torch.optim.")


def replicated(wrappers: Iterable[Any], optimizers: Iterable[Any]) -> dict[int, int]:
    """Numbers, by their addresses, the parameters that all ranks have alike, and torch's optimizers' state for them."""
    # Another optimizer may keep something of its own on each rank.
    stock = [each for each in optimizers if is_stock(each)]
    places: dict[int, int] = {}
    for wrapper in wrappers:
        if wrapper.process_group.size() != sys.modules["torch"].distributed.get_world_size():
            continue
        for name, parameter in wrapper.module.named_parameters():
            if name in wrapper.parameters_to_ignore:
                continue
            states = [each.state[parameter] for each in stock if parameter in each.state]
            for value in (parameter, *(state[key] for state in states for key in sorted(state, key=str))):
                if hasattr(value, "data_ptr") and tensors.is_plain(value):
                    places.setdefault(value.data_ptr(), len(places))
    places.pop(0, None)
    return places


class GradientOrder:
    """
    DDP sums its first gradients in other buckets than all later ones, which it lays out by the order in which those
    arrived. On three ranks or more, the buckets decide how sums are rounded. So a resumed job repeats that first step.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        ignored = wrapper.parameters_to_ignore
        named = wrapper.module.named_parameters()
        self._parameters = [each for name, each in named if each.requires_grad and name not in ignored]
        self._order: dict[int, None] = {}
        self._hooks: list[Any] = []

    def _matters(self) -> bool:
        wrapper = self._wrapper
        return wrapper.process_group.size() > 2 and not (wrapper.find_unused_parameters or wrapper.static_graph)

    def record(self) -> None:
        if self._matters() and not self._order:
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, index))
                for index, parameter in enumerate(self._parameters)
            ]

    def _arrived(self, index: int, _: object) -> None:
        self._order.setdefault(index)

    def recorded(self) -> list[int]:
        if len(self._order) < len(self._parameters):
            return []
        while self._hooks:
            self._hooks.pop().remove()
        return list(self._order)

    def repeat(self, order: list[int]) -> None:
        """A collective: it sums gradients of zero."""
        if not self._matters() or len(order) != len(self._parameters):
            return
        self._order = dict.fromkeys(order)
        before = [parameter.grad for parameter in self._parameters]
        reducer = self._wrapper.reducer
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        for index in order:
            parameter = self._parameters[index]
            parameter.backward(sys.modules["torch"].zeros_like(parameter))
        for parameter, gradient in zip(self._parameters, before):
            parameter.grad = gradient
