"""
A stand-in for torch with NCCL, which needs a GPU. Its counters, status and flight recorder behave as PyTorch's
ProcessGroupNCCL.cpp and FlightRecorderDetail.hpp have them. It shows that the probe reads those, and no more.
"""

import ctypes
import os
import pickle
import select
import sys
import types

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
entries = []
#: Collectives and transfers are counted apart, and the status has the number of either.
counts = {"collective": 0, "p2p": 0}
status = {"last_enqueued_collective": -1, "last_completed_collective": -1}
#: `blocking_wait`: no watchdog keeps the status or retires entries. `stuck_driver`: asking about an entry that is not
#: retired blocks, with the GIL held. `recording`: the recorder is on. `counting`: the backend has a counter.
mode = types.SimpleNamespace(blocking_wait=False, stuck_driver=False, recording=True, counting=True)


class Group:
    def rank(self):
        return rank

    def _get_sequence_number_for_group(self):
        if not mode.counting:
            raise RuntimeError("the backend does not yet support sequence numbers")
        return counts["collective"]


def _append(name, p2p):
    entry = {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": counts["collective"],
        "p2p_seq_id": counts["p2p"],
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[4]],
        "input_dtypes": ["Float"],
        "state": "scheduled",
        "retired": False,
        "is_p2p": p2p,
    }
    entries.append(entry)
    return entry


def record(name, done, parts=()):
    """Enqueues an operation, and gives the function that finishes it. `parts` are the transfers of a batch."""
    p2p = name.startswith(("send", "recv"))
    counter = "p2p" if p2p or parts else "collective"
    counts[counter] += 1
    number = counts[counter]
    for part in parts:
        _append(part, True)
    entry = _append(name, p2p)
    if mode.blocking_wait:
        # The cache hands out the same event again, and older entries answer for it too.
        for older in entries:
            older["state"] = "scheduled"
    else:
        status["last_enqueued_collective"] = number

    def finish():
        entry["state"] = "completed"
        if not mode.blocking_wait:
            entry["retired"] = True
            status["last_completed_collective"] = number

    if done:
        finish()
    return finish


def dump(collectives, stacks, only_active):
    if not mode.recording or not entries:
        return dump_nothing()
    if collectives and mode.stuck_driver and not all(entry["retired"] for entry in entries):
        ctypes.PyDLL(None).sleep(600)
    return pickle.dumps({"pg_status": {"0": status}, **({"entries": entries} if collectives else {})})


def dump_nothing(*_):
    return pickle.dumps({"pg_status": {}, "entries": []})


def block_on_the_device(seconds=None):
    select.select([], [], [], seconds)


def call(name, seconds):
    """Blocks in a function of torch.distributed, and moves no counter."""
    names = {"select": select}
    source = f"def {name}(group=None): select.select([], [], [], {seconds})"
    exec(compile(source, "torch/distributed/distributed_c10d.py", "exec"), names)
    names[name]()


group = Group()
world = types.SimpleNamespace(
    default_pg=group,
    pg_names={group: "0"},
    pg_group_ranks={group: {member: member for member in range(size)}},
    pg_backend_config={group: "cuda:nccl"},
)


def install(version="2.9.0", **c10d):
    native = types.SimpleNamespace(_dump_nccl_trace=dump)
    if int(version.split(".")[1]) >= 8:
        native._dump_fr_trace = dump_nothing
    sys.modules["torch"] = types.SimpleNamespace(
        __version__=version, _C=types.SimpleNamespace(_distributed_c10d=native)
    )
    sys.modules["torch.distributed.distributed_c10d"] = types.SimpleNamespace(
        ProcessGroup=Group, get_debug_level=lambda: types.SimpleNamespace(name="OFF"), **c10d
    )
