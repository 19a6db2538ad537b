"""A loop's state: how each kind of value is captured, and how it is put back."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _probe
from . import generators, replicas, shards, tensors
from .stored import Refusal, Stored

#: torch has only its words to tell a state of another shape from a failure to copy, which a restart may cure.
_MISFIT = re.compile(r"(Missing key|Unexpected key|size mismatch for|loaded state dict (has|contains) ).*")


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_loader(value: object) -> bool:
    return _is(value, "torch.utils.data", "DataLoader")


def _unwrapped(value: Any) -> Any:
    """What is inside DDP and `torch.compile`, so that the stored keys are the model's own."""
    if _is(value, "torch.nn.parallel", "DistributedDataParallel"):
        return _unwrapped(value.module)
    return _unwrapped(value._orig_mod) if _is(value, "torch._dynamo.eval_frame", "OptimizedModule") else value


def _epoch_samplers(loader: Any) -> list[Any]:
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return [each for each in samplers if hasattr(each, "set_epoch") and hasattr(each, "epoch")]


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if _is(a, "torch", "Tensor") and tensors.is_plain(a):
        return bool(a.shape == b.shape and a.dtype == b.dtype and tensors.bytes_of(a).equal(tensors.bytes_of(b)))
    return a == b if isinstance(a, (set, frozenset)) else pickle.dumps(a) == pickle.dumps(b)


def _keep_precision(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Loading casts the state to each parameter's type, which would round the fp32 moments of a bf16 parameter."""
    for group, stored_group in zip(optimizer.param_groups, state.get("param_groups", ())):
        for parameter, index in zip(group["params"], stored_group["params"]):
            loaded = optimizer.state.get(parameter, {})
            for key, value in state.get("state", {}).get(index, {}).items():
                if hasattr(value, "dtype") and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


@contextlib.contextmanager
def refusing_another_model(name: str, stored: Stored) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        misfit = _MISFIT.search(str(error))
        if misfit is None:
            raise
        raise Refusal(
            f"{name!r} does not fit the snapshot of step {stored.step}: {misfit[0][:300].rstrip('. ')}",
            "Run the script as it was, or name another folder to start from nothing.",
        ) from error


class State:
    """The values that a script names, and what goes with them."""

    def __init__(self, values: Mapping[str, object]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f'the state must be a dict, such as {{"model": model}}, not a {type(values).__name__}')
        self._values: dict[str, Any] = {}
        for name, value in values.items():
            if not isinstance(name, str) or name.startswith("."):
                raise TypeError(f"a name in the state must be text that does not begin with a dot, not {name!r}")
            if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
                self._values[name] = _unwrapped(value)
            elif generators.Named.fits(value):
                self._values[name] = generators.Named(value)
            else:
                hint = ". Use torchdata's StatefulDataLoader" if _is_loader(value) else ""
                raise TypeError(
                    f"{name!r} has no state_dict and load_state_dict: its type is {type(value).__name__}{hint}"
                )
        self._modules: list[Any] = [each for each in values.values() if _is(each, "torch.nn", "Module")]
        self._optimizers: list[Any] = [each for each in values.values() if _is(each, "torch.optim", "Optimizer")]
        self._module_parameters = [each for module in self._modules for each in module.parameters()]
        self._wrappers = replicas.find_wrappers(self._modules) if self._modules else []
        self._orders = [replicas.GradientOrder(wrapper) for wrapper in self._wrappers]
        self._versions: dict[int, int] = {}

    def _parameters(self) -> Iterator[Any]:
        added = (each for optimizer in self._optimizers for each in _parameters_of(optimizer))
        return iter({id(each): each for each in (*self._module_parameters, *added)}.values())

    def trained(self) -> dict[int, Any]:
        """By their addresses, the tensors that as a rule only an optimizer's step changes."""
        moments = (value for each in self._optimizers for state in each.state.values() for value in _values_of(state))
        found = (tensors.local(each) for each in (*self._parameters(), *moments))
        return {each.data_ptr(): each for each in found if tensors.is_plain(each)}

    def replicated(self) -> dict[int, int]:
        return replicas.replicated(self._wrappers, self._optimizers)

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for each in self._optimizers for parameter in _parameters_of(each))

    def was_updated(self) -> bool:
        """Whether, since the last call, all of some optimizer's parameters that have gradients were written."""
        before, self._versions = self._versions, {id(each): each._version for each in self._parameters()}
        written = (
            {each._version != before.get(id(each), each._version) for each in parameters if each.grad is not None}
            for parameters in map(_parameters_of, self._optimizers)
        )
        return {True} in written

    def start(self) -> None:
        """Called before the first step."""
        for order in self._orders:
            order.record()

    def entries(self) -> dict[str, Any]:
        return {name: value.state_dict() for name, value in self._values.items()}

    def capture(self) -> dict[str, Any]:
        loaders = {name: value for name, value in self._values.items() if _is_loader(value)}
        return {
            **self.entries(),
            ".epochs": {name: [each.epoch for each in _epoch_samplers(loader)] for name, loader in loaders.items()},
            ".gradients": [order.recorded() for order in self._orders],
            # Last, because a loader's state may draw from them.
            ".generators": generators.capture(),
        }

    def repeat_first_step(self, stored: Stored) -> None:
        if stored.world_size == _place()[1]:
            for order, recorded in zip(self._orders, stored.read(".gradients", _place()[0])):
                order.repeat(recorded)

    def restore(self, stored: Stored) -> None:
        rank, world_size = _place()
        source, resized = rank % stored.world_size, world_size != stored.world_size
        for name in self._values:
            if not stored.has(name, source):
                held = ", ".join(map(repr, stored.names(source))) or "nothing"
                reason = f"the snapshot of step {stored.step} has no {name!r}: it has {held}"
                raise Refusal(reason, "Leave that out of the state, or name another folder to start from nothing.")
        if resized:
            self._refuse_what_differs(stored, rank, world_size)
        self.repeat_first_step(stored)
        meshes = shards.Meshes([each for each in self._parameters() if tensors.local(each) is not each])
        epochs = stored.read(".epochs", source)
        for name, value in self._values.items():
            # A new rank keeps its own seeds, lest two ranks draw the same numbers.
            if rank >= stored.world_size and isinstance(value, generators.Named):
                continue
            # These move a state to their parameters' device, which need not be the current one, nor have room for two.
            on_cpu = _is(value, "torch.nn", "Module") or _is(value, "torch.optim", "Optimizer")
            state = stored.read(name, source, meshes, resized, on_cpu)
            with refusing_another_model(name, stored):
                value.load_state_dict(state)
            if _is(value, "torch.optim", "Optimizer"):
                _keep_precision(value, state)
            elif _is_loader(value):
                for sampler, epoch in zip(_epoch_samplers(value), epochs.get(name, ())):
                    sampler.set_epoch(epoch)
                # This makes its iterator, which draws from torch's generator.
                value.state_dict()
        if rank < stored.world_size:
            generators.restore(stored.read(".generators", rank))

    def _refuse_what_differs(self, stored: Stored, rank: int, world_size: int) -> None:
        """Between them, the new ranks compare every old rank with the first."""
        others = range(rank or world_size, stored.world_size, world_size)
        for name, value in self._values.items():
            if isinstance(value, generators.Named):
                continue
            # Statistics such as BatchNorm's may differ, and any rank's will do.
            buffers = [key for key, _ in value.named_buffers()] if _is(value, "torch.nn", "Module") else []

            def outline(old: int, name: str = name, buffers: list[str] = buffers) -> Any:
                state = stored.outline(name, old) if stored.has(name, old) else None
                return {key: each for key, each in state.items() if key not in buffers} if buffers and state else state

            if _is_loader(value):
                why = "it counts the batches of one rank"
            elif any(not _same(outline(0), outline(old)) for old in others):
                why = "it differs among the ranks"
            else:
                continue
            raise Refusal(
                f"{name!r} in the snapshot of step {stored.step} cannot be carried from {stored.world_size} ranks "
                f"to {world_size}: {why}",
                f"Run the job with {stored.world_size} ranks, or leave {name!r} out of the state.",
            )


def _parameters_of(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _values_of(state: object) -> Iterator[Any]:
    return iter(state.values() if isinstance(state, Mapping) else ())


def _place() -> tuple[int, int]:
    link = _probe.link()
    return (0, 1) if link is None else (link.rank, link.world_size)
