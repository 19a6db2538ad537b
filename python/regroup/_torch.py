"""
Everything that depends on torch's private names. It reads the modules that the script has loaded, and loads none.

No process group is kept beyond a call: that would keep its sockets open after the script has destroyed it.
"""

from __future__ import annotations

import os
import sys

from . import _frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from ._wire import Message

_SAME_SIZE = ("all_reduce", "broadcast", "reduce")


def loaded() -> Any:
    """`torch.distributed.distributed_c10d`, once its import is over."""
    modules = [sys.modules.get(name) for name in ("torch", "torch.distributed.distributed_c10d")]
    busy = any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)
    return None if busy else modules[1]


def on_error(tell: Callable[[], None]) -> bool:
    """Calls `tell` where torch logs a failed call, before the script can catch it. False until torch has that log."""
    logger = getattr(sys.modules.get("torch.distributed.c10d_logger"), "_c10d_logger", None)
    if logger is None:
        return False

    def passes(_: object) -> bool:
        tell()
        return True

    logger.addFilter(passes)
    return True


def _operation(recorded: str) -> str:
    """`all_gather` for `nccl:_all_gather_base`: the forms of one collective can stand in for each other."""
    name = recorded.partition(":")[2].replace("allreduce", "all_reduce").replace("allgather", "all_gather")
    name = name.replace("alltoall", "all_to_all").replace("_coalesced", "").replace("_oop", "")
    if name.endswith("barrier"):
        return "barrier"
    return _frames.COLLECTIVES.get(name) or name.lstrip("_")


class Torch:
    def __init__(self, c10d: Any, rank: int, world_size: int) -> None:
        self._c10d = c10d
        self._world = c10d._world
        self._rank = rank
        self._world_size = world_size
        native = sys.modules["torch"]._C._distributed_c10d
        # Gloo and NCCL each keep a flight recorder of their own.
        self._dumps = {
            backend: getattr(native, name)
            for backend, name in (("gloo", "_dump_fr_trace"), ("nccl", "_dump_nccl_trace"))
            if hasattr(native, name)
        }
        self._loads = sys.modules["_pickle"].loads

    def lacks_recorder(self) -> bool:
        """Gloo has had one since torch 2.8."""
        version = str(sys.modules["torch"].__version__).split(".")
        return "gloo" not in self._dumps and (int(version[0]), int(version[1])) >= (2, 8)

    def is_closed(self) -> bool:
        """Whether the script has destroyed its groups, even ones that lived for too short a time to be seen."""
        return getattr(self._c10d, "_backend", None) is not None and self._world.default_pg is None

    def is_the_jobs(self) -> bool:
        """Whether torch's ranks are the launcher's. A script may make a world of its own, as of one rank."""
        ranks = self._world.pg_group_ranks.get(self._world.default_pg, {})
        return len(ranks) == self._world_size and self._world.default_pg.rank() == self._rank

    def counts(self) -> dict[str, int]:
        counts = {}
        for group, name in self._world.pg_names.copy().items():
            try:
                counts[name] = group._get_sequence_number_for_group()
            except RuntimeError:
                # Its backend does not count.
                counts[name] = 0
        return counts

    def backends(self) -> set[str]:
        """Those in use that have a recorder."""
        configs = " ".join(self._world.pg_backend_config.copy().values())
        return {backend for backend in self._dumps if backend in configs}

    def records_gloo(self) -> bool:
        """Then an empty recorder means that the counters hold only sends and receives."""
        size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"))
        return self.backends() == {"gloo"} and size != "0"

    def status(self) -> dict[str, dict[str, dict[str, int]]]:
        """The last operation that each group enqueued and completed, by backend. It takes microseconds."""
        statuses = {}
        for backend in self.backends():
            try:
                statuses[backend] = self._loads(self._dumps[backend](False, False, False)).get("pg_status", {})
            except TypeError:
                # Before torch 2.4 the dump took no arguments, and its entries had another form.
                del self._dumps[backend]
        return {backend: status for backend, status in statuses.items() if status}

    def _members(self, group: object) -> Message:
        ranks = list(self._world.pg_group_ranks.get(group, ()))
        return {} if len(ranks) in (0, self._world_size) else {"ranks": sorted(ranks)}

    def _global_rank(self, group: object, group_rank: object) -> int | None:
        ranks = self._world.pg_group_ranks.get(group, {})
        return next((rank for rank, own in ranks.items() if own == group_rank), None)

    def recorded(self, counts: dict[str, int]) -> tuple[dict[str, int], list[Message]]:
        """The collectives entered in each group, and the oldest pending in each. It takes some 15 ms."""
        groups = {name: group for group, name in self._world.pg_names.copy().items()}
        entered, pending = {}, []
        for backend in self.status():
            by_group: dict[str, list[Message]] = {}
            for entry in self._loads(self._dumps[backend](True, False, False)).get("entries", ()):
                entries = by_group.setdefault(entry["process_group"][0], [])
                # Names are used again after destroy_process_group.
                if entries and entries[-1]["pg_id"] != entry["pg_id"]:
                    entries.clear()
                entries.append(entry)
            for name, entries in by_group.items():
                if name not in groups:
                    continue
                # A group with both backends has a sequence in each, and its counter is NCCL's.
                counted = backend == "nccl" or "nccl" not in self._world.pg_backend_config[groups[name]]
                if counted and entries[-1]["collective_seq_id"] > counts.get(name, 0):
                    continue
                key = name if counted else f"{name}/{backend}"
                # Some releases of NCCL's backend number a batch of sends as a collective.
                exact = not any(entry.get("is_p2p") for entry in entries)
                if exact:
                    entered[key] = entries[-1]["collective_seq_id"]
                pending += self._pending(entries, backend, key, groups[name], exact)
        return entered, pending

    def total(self) -> int | None:
        """The collectives entered in the default group, even a destroyed one, if gloo's recorder knows."""
        if "gloo" not in self._dumps:
            return None
        entries = self._loads(self._dumps["gloo"](True, False, False)).get("entries", ())
        own = [entry for entry in entries if entry["process_group"][0] == "0"]
        return int(own[-1]["collective_seq_id"]) if own else None if entries else 0

    def _pending(self, entries: list[Message], backend: str, key: str, group: object, exact: bool) -> list[Message]:
        done = [entry["retired"] or entry["state"] == "completed" for entry in entries]
        if backend == "nccl":
            # The parts of a coalesced operation are never retired themselves.
            first = max((index + 1 for index, finished in enumerate(done) if finished), default=0)
            unfinished = entries[first:]
        else:
            unfinished = [entry for entry, finished in zip(entries, done) if not finished]
        for entry in unfinished:
            operation = _operation(entry["profiling_name"])
            if entry.get("is_p2p"):
                # As `send 0->1` or `recv 1<-0`, in the group's own ranks.
                verb, _, route = operation.partition(" ")
                other = route.replace("<-", "->").partition("->")[2]
                peer = self._global_rank(group, int(other)) if other.isdigit() else None
                return [transfer(verb if verb in ("send", "recv") else "wait", peer)]
            wait = collective(key, operation, entry["collective_seq_id"], "recorder" if exact else "stack")
            if operation in _SAME_SIZE and len(entry["input_sizes"]) == 1 and entry.get("input_dtypes"):
                elements = 1
                for length in entry["input_sizes"][0]:
                    elements *= length
                wait["size"] = f"{elements} x {entry['input_dtypes'][0]}"
            return [{**wait, **self._members(group)}]
        return []

    def called(self, frame: FrameType, counts: dict[str, int]) -> list[Message]:
        """The wait of a frame of torch.distributed, from its arguments."""
        name, values = frame.f_code.co_name, frame.f_locals
        group = values.get("group") or self._world.default_pg
        key = self._world.pg_names.get(group)
        if key is None:
            return []
        # Under DETAIL a call first waits uncounted, and would seem to disagree with ranks still in the one before.
        if name == "monitored_barrier" or name in _frames.COLLECTIVES and self._c10d.get_debug_level().name == "DETAIL":
            return [{"_tag": "Meeting", "operation": _frames.COLLECTIVES.get(name, name), **self._members(group)}]
        if name in _frames.COLLECTIVES:
            wait = collective(key, _frames.COLLECTIVES[name], counts.get(key, 0), "stack")
            return [{**wait, **self._members(group)}]
        side = "dst" if name == "send" else "src"
        peer = values.get(side)
        return [transfer(name, self._global_rank(group, values.get(f"group_{side}")) if peer is None else int(peer))]

    def meeting(self, innermost: FrameType, frame: FrameType) -> list[Message]:
        wait = {"_tag": "Meeting", "operation": frame.f_code.co_name}
        if frame.f_code.co_name == "init_process_group":
            sizes = (_frames.innermost_local(innermost, frame, name) for name in ("world_size", "group_size"))
            is_ours = self._world_size in sizes and _frames.innermost_local(innermost, frame, "rank") == self._rank
            return [wait] if is_ours else []
        ranks = frame.f_locals.get("ranks")
        if not self.is_the_jobs():
            return []
        return [wait if ranks is None or self._rank not in ranks else {**wait, "ranks": sorted(map(int, ranks))}]

    def guessed(self, counts: dict[str, int]) -> list[Message]:
        """Without a recorder, nothing says whether C++ code is waiting for a group's last collective."""
        return [
            {**collective(name, "collective", counts[name], "guess"), **self._members(group)}
            for group, name in self._world.pg_names.copy().items()
            if counts.get(name)
        ]


def collective(group: str, operation: str, number: int, source: str) -> Message:
    return {"_tag": "Collective", "group": group, "operation": operation, "number": number, "source": source}


def transfer(operation: str, peer: int | None) -> Message:
    return {"_tag": "Transfer", "operation": operation, **({} if peer is None else {"peer": peer})}
