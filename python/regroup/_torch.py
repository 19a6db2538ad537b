"""
Reads torch's process groups through its private names, from the modules that the script has loaded. It loads none.

No process group is kept beyond a call: that would keep its sockets open after the script has destroyed it.
"""

from __future__ import annotations

import sys

from . import _frames, _recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from ._recorder import Status
    from ._wire import Message

    #: A wait, its backend, and the thread that made its call.
    Pending = tuple[Message, str, str | None]


def loaded() -> Any:
    """`torch.distributed.distributed_c10d`, once its import is over."""
    modules = [sys.modules.get(name) for name in ("torch", "torch.distributed.distributed_c10d")]
    busy = any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)
    return None if busy else modules[1]


def on_error(listener: Callable[[], None]) -> bool:
    """Calls `listener` when torch logs a failed call, before the script can catch it. False until that log exists."""
    logger = getattr(sys.modules.get("torch.distributed.c10d_logger"), "_c10d_logger", None)
    if logger is None:
        return False

    def passes(_: object) -> bool:
        listener()
        return True

    logger.addFilter(passes)
    return True


class Torch:
    def __init__(self, c10d: Any, rank: int, world_size: int) -> None:
        self._c10d = c10d
        self._world = c10d._world
        self._rank = rank
        self._world_size = world_size
        self._recorders = _recorder.Recorders()

    def _version(self) -> tuple[int, int]:
        major, minor, *_ = str(sys.modules["torch"].__version__).split(".")
        return int(major), int(minor)

    def lacks_recorder(self) -> bool:
        """Whether gloo's recorder is missing although it should exist, as it does since torch 2.8."""
        return not self._recorders.exists("gloo") and self._version() >= (2, 8)

    def is_closed(self) -> bool:
        """Whether the script has destroyed its groups, even ones that lived for too short a time to be seen."""
        return getattr(self._c10d, "_backend", None) is not None and self._world.default_pg is None

    def matches_job(self) -> bool:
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

    def _backends_of(self, group: object) -> set[str]:
        """The group's backends, parsed from a text such as `cpu:gloo,cuda:nccl`."""
        return {part.rpartition(":")[2] for part in self._world.pg_backend_config.get(group, "").split(",")}

    def _counter_of(self, group: object) -> str | None:
        """The one backend whose calls move the group's counter."""
        backends = self._backends_of(group)
        return "nccl" if "nccl" in backends else "gloo" if backends == {"gloo"} else None

    def backends(self) -> set[str]:
        return {backend for group in self._world.pg_names.copy() for backend in self._backends_of(group)}

    def status(self) -> dict[str, Status]:
        """The recorder's status for each backend in use that has it on. It takes microseconds."""
        statuses = {backend: self._recorders.status(backend) for backend in self.backends()}
        return {backend: status for backend, status in statuses.items() if status is not None}

    def _members(self, group: object) -> Message:
        ranks = list(self._world.pg_group_ranks.get(group, ()))
        return {} if len(ranks) in (0, self._world_size) else {"ranks": sorted(ranks)}

    def _global_rank(self, group: object, group_rank: object) -> int | None:
        ranks = self._world.pg_group_ranks.get(group, {})
        return next((rank for rank, own in ranks.items() if own == group_rank), None)

    def recorded(self, counts: dict[str, int], statuses: dict[str, Status]) -> tuple[dict[str, int], list[Pending]]:
        """The collectives entered in each group, and what holds each up, by the recorders of these backends."""
        groups = {name: group for group, name in self._world.pg_names.copy().items()}
        entered, pending = {}, []
        for backend, status in statuses.items():
            for name, entries in self._recorders.entries(backend).items():
                if name not in groups:
                    continue
                # A group with several backends has a sequence in each.
                counted = backend == self._counter_of(groups[name])
                if counted and entries[-1]["collective_seq_id"] > counts.get(name, 0):
                    continue
                key = name if counted else f"{name}/{backend}"
                exact = not _recorder.may_count_transfers(entries)
                if exact:
                    entered[key] = entries[-1]["collective_seq_id"]
                parts = _recorder.unfinished(entries, backend, status)
                if not parts:
                    continue
                if parts[0].get("is_p2p"):
                    wait = self._transfer_wait(parts, entries, groups[name])
                else:
                    wait = self._collective_wait(parts[-1], key, groups[name], "recorder" if exact else "stack")
                pending.append((wait, backend, parts[-1].get("thread_id")))
        return entered, pending

    def _collective_wait(self, entry: Message, key: str, group: object, source: str) -> Message:
        wait = collective(key, _recorder.operation_of(entry), entry["collective_seq_id"], source)
        size = _recorder.size_of(entry)
        return {**wait, **self._members(group), **({} if size is None else {"size": size})}

    def _transfer_wait(self, parts: list[Message], entries: list[Message], group: object) -> Message:
        """The wait for a transfer, or for a batch of them. The recorder does not say which part of a batch is stuck."""
        routes = {route for route in map(_recorder.route_of, parts) if route is not None}
        if len(routes) != 1:
            peers = {self._global_rank(group, peer) for _, peer in routes}
            known = sorted(peer for peer in peers if peer is not None)
            return {**transfer("wait", None), "queued": True, **({"peers": known} if known else {})}
        (route,) = routes
        wait = {**transfer(route[0], self._global_rank(group, route[1])), "queued": True}
        if group is self._world.default_pg and _recorder.has_first_operation(entries):
            last = next(index for index, entry in enumerate(entries) if entry is parts[-1])
            wait["number"] = sum(_recorder.route_of(entry) == route for entry in entries[: last + 1])
        return wait

    def total(self) -> int | None:
        """The collectives entered in the default group, even a destroyed one, if gloo's recorder knows."""
        if self._recorders.status("gloo") is None:
            return None
        entries = self._recorders.entries("gloo")
        return int(entries["0"][-1]["collective_seq_id"]) if "0" in entries else None if entries else 0

    def transfers(self) -> list[Message] | None:
        """All that the rank sent and received by NCCL in the default group, if that is known and safe to ask."""
        status = self._recorders.status("nccl")
        if status is None or _recorder.is_busy(status) or _recorder.has_no_watchdog(status):
            return None
        by_group = self._recorders.entries("nccl")
        if by_group and not ("0" in by_group and _recorder.has_first_operation(by_group["0"])):
            return None
        routes = [route for route in map(_recorder.route_of, by_group.get("0", ())) if route is not None]
        return [{"operation": verb, "peer": peer, "count": routes.count((verb, peer))} for verb, peer in set(routes)]

    def call_waits(self, frame: FrameType, counts: dict[str, int]) -> tuple[str | None, list[Message]]:
        """The group and the wait of a frame of torch.distributed, from its arguments."""
        name, values = frame.f_code.co_name, frame.f_locals
        group = values.get("group") or self._world.default_pg
        key = self._world.pg_names.get(group)
        if key is None:
            return None, []
        backends = self._backends_of(group)
        if name in ("send", "recv"):
            side = "dst" if name == "send" else "src"
            peer = values.get(side)
            wait = transfer(name, self._global_rank(group, values.get(f"group_{side}")) if peer is None else int(peer))
            return key, [wait if backends <= {"gloo", "mpi"} else {**wait, "queued": True}]
        operation = _frames.COLLECTIVES.get(name, name)
        # The counter must have moved for this very call, or ranks in two calls would seem to disagree on one. It has
        # not if another backend serves the call; and under DETAIL a call first waits uncounted.
        counted = backends == {self._counter_of(group)} and counts.get(key) and name in _frames.COLLECTIVES
        if counted and self._c10d.get_debug_level().name != "DETAIL":
            # Gloo's counter leaves sends and receives out up to torch 2.1.
            exact = {"exact": True} if backends == {"gloo"} and self._version() <= (2, 1) else {}
            return key, [{**collective(key, operation, counts[key], "stack"), **self._members(group), **exact}]
        return key, [{"_tag": "Meeting", "operation": operation, **self._members(group)}]

    def init_waits(self, innermost: FrameType, frame: FrameType) -> list[Message]:
        """The wait of a thread in `init_process_group` or `new_group`, unless the group is not the job's."""
        wait = {"_tag": "Meeting", "operation": frame.f_code.co_name}
        if frame.f_code.co_name == "init_process_group":
            sizes = (_frames.innermost_local(innermost, frame, name) for name in ("world_size", "group_size"))
            is_ours = self._world_size in sizes and _frames.innermost_local(innermost, frame, "rank") == self._rank
            return [wait] if is_ours else []
        ranks = frame.f_locals.get("ranks")
        if not self.matches_job():
            return []
        return [wait if ranks is None or self._rank not in ranks else {**wait, "ranks": sorted(map(int, ranks))}]

    def guessed_waits(self, counts: dict[str, int], backends: set[str]) -> list[Message]:
        """Possible waits, for backends whose recorder was not read: the last collective of each of their groups."""
        return [
            {**collective(name, "collective", counts[name], "guess"), **self._members(group)}
            for group, name in self._world.pg_names.copy().items()
            if counts.get(name) and self._backends_of(group) & backends
        ]


def examine() -> bool:
    """For `regroup doctor`: whether torch keeps a recorder. It raises if the probe could not read torch's groups."""
    c10d = loaded()
    torch = Torch(c10d, 0, 1)
    torch.is_closed()
    torch.counts()
    for owner, name in (
        (c10d._world, "pg_group_ranks"),
        (c10d._world, "pg_backend_config"),
        (c10d.ProcessGroup, "_get_sequence_number_for_group"),
    ):
        getattr(owner, name)
    return _recorder.Recorders().exists("gloo")


def collective(group: str, operation: str, number: int, source: str) -> Message:
    return {"_tag": "Collective", "group": group, "operation": operation, "number": number, "source": source}


def transfer(operation: str, peer: int | None) -> Message:
    return {"_tag": "Transfer", "operation": operation, **({} if peer is None else {"peer": peer})}
