"""Reads torch's flight recorders, one for gloo and one for NCCL. Ranks here are numbered within their group."""

from __future__ import annotations

import os
import sys

from . import _frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._wire import Message

    #: The numbers of the operations that each group last enqueued and completed.
    Status = dict[str, tuple[int, int]]


class Recorders:
    def __init__(self) -> None:
        native = sys.modules["torch"]._C._distributed_c10d
        self._dumps = {
            backend: getattr(native, name)
            for backend, name in (("gloo", "_dump_fr_trace"), ("nccl", "_dump_nccl_trace"))
            if hasattr(native, name)
        }
        self._loads = sys.modules["_pickle"].loads

    def exists(self, backend: str) -> bool:
        return backend in self._dumps

    def status(self, backend: str) -> Status | None:
        """The groups' counters, or None if the recorder is off. It takes microseconds, and asks no device."""
        try:
            summary = self._loads(self._dumps[backend](False, False, False)) if self.exists(backend) else {}
        except TypeError:
            # Before torch 2.4 the dump took no arguments, and its entries had another form.
            del self._dumps[backend]
            return None
        status = {
            key: (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
            for key, group in summary.get("pg_status", {}).items()
        }
        return status if status or summary.get("pg_config") else None

    def entries(self, backend: str) -> dict[str, list[Message]]:
        """
        Each group's entries, the oldest first. It takes some 15 ms, with the GIL held.

        NCCL's recorder asks the driver about each entry that is not retired, and that can block until it is retired.
        """
        by_group: dict[str, list[Message]] = {}
        for entry in self._loads(self._dumps[backend](True, False, False)).get("entries", ()):
            entries = by_group.setdefault(entry["process_group"][0], [])
            # Group names are used again after destroy_process_group.
            if entries and entries[-1]["pg_id"] != entry["pg_id"]:
                entries.clear()
            entries.append(entry)
        return by_group


def is_busy(status: Status) -> bool:
    """Whether an operation is pending. Only a hint for NCCL, whose field holds either of two separate counts."""
    return any(enqueued != completed for enqueued, completed in status.values())


def has_no_watchdog(status: Status) -> bool:
    """Whether NCCL runs under TORCH_NCCL_BLOCKING_WAIT, where nothing updates the status or retires an entry."""
    return any(enqueued < 0 for enqueued, _ in status.values())


def has_freed_events(status: Status) -> bool:
    """Whether entries may refer to freed CUDA events: so they do if none is retired and torch's event cache is off."""
    cache = os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "1")
    return has_no_watchdog(status) and cache.lower() in ("0", "n", "no", "f", "false")


def operation_of(entry: Message) -> str:
    """An entry's operation, as `all_gather` for `nccl:_all_gather_base`. All forms of a collective get one name."""
    name: str = entry["profiling_name"].partition(":")[2]
    name = name.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
    name = name.replace("alltoall", "all_to_all").replace("_coalesced", "").replace("_oop", "")
    if name.endswith("barrier"):
        return "barrier"
    return _frames.COLLECTIVES.get(name) or name.lstrip("_")


def route_of(entry: Message) -> tuple[str, int] | None:
    """The verb and the peer of `send 0->1` or `recv 1<-0`."""
    verb, _, route = operation_of(entry).partition(" ")
    peer = route.replace("<-", "->").partition("->")[2]
    return (verb, int(peer)) if verb in ("send", "recv") and peer.isdigit() else None


def size_of(entry: Message) -> str | None:
    """The tensor's size and type, for a collective in which every member must pass the same."""
    same = operation_of(entry) in ("all_reduce", "broadcast", "reduce")
    if not same or len(entry["input_sizes"]) != 1 or not entry.get("input_dtypes"):
        return None
    elements = 1
    for length in entry["input_sizes"][0]:
        elements *= length
    return f"{elements} x {entry['input_dtypes'][0]}"


def has_first_operation(entries: list[Message]) -> bool:
    """Whether the recorder's ring buffer still holds the group's first operation."""
    return bool(entries[0]["collective_seq_id"] + entries[0].get("p2p_seq_id", entries[0].get("is_p2p", 0)) <= 1)


def _operations(entries: list[Message]) -> list[list[Message]]:
    """Groups entries by operation. A batch's parts share its numbers, and precede the entry that has its state."""

    def mark(entry: Message) -> object:
        return entry["collective_seq_id"], entry.get("p2p_seq_id")

    operations: list[list[Message]] = []
    for entry in reversed(entries):
        batch = operations[-1] if operations and operation_of(operations[-1][-1]) == "coalesced" else None
        is_part = not entry["retired"] and operation_of(entry) != "coalesced"
        if batch is not None and is_part and mark(entry) == mark(batch[-1]):
            if len(batch) == 1 or entry.get("is_p2p") == batch[0].get("is_p2p"):
                batch.insert(0, entry)
                continue
        operations.append([entry])
    return operations[::-1]


def may_count_transfers(entries: list[Message]) -> bool:
    """Whether the collectives' count may include a batch of transfers, as it does in some releases of torch."""
    return any(entry.get("is_p2p") for entry in entries) and any(operation_of(one) == "coalesced" for one in entries)


def unfinished(entries: list[Message], backend: str, status: Status) -> list[Message]:
    """The entries of the operation that holds a group up, if any."""
    operations = _operations(entries)
    if backend == "nccl" and has_no_watchdog(status):
        # The state of an older entry is that of whichever operation now reuses its CUDA events.
        operations = operations[-1:]
    done = [parts[-1]["retired"] or parts[-1]["state"] == "completed" for parts in operations]
    if all(done):
        return []
    # Each pair of ranks has its own stream, so an old transfer may be pending while later operations finish.
    after = len(done) - done[::-1].index(True) if backend == "nccl" and any(done) and not done[-1] else 0
    return operations[done.index(False, after)]
