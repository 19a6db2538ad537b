"""
A stand-in for torch with NCCL, which needs a GPU. Its flight recorder's entries have the form that PyTorch's
ProcessGroupNCCL.cpp and FlightRecorderDetail.hpp give them. It shows that the probe reads that form, and no more.
"""

import os
import pickle
import sys
import types

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
entries = []


class Group:
    def rank(self):
        return rank

    def _get_sequence_number_for_group(self):
        return entries[-1]["collective_seq_id"] if entries else 0


def record(name, done, p2p=False):
    entries.append(
        {
            "pg_id": 0,
            "process_group": ("0", "default_pg"),
            "collective_seq_id": group._get_sequence_number_for_group() + (not p2p),
            "profiling_name": f"nccl:{name}",
            "input_sizes": [[4]],
            "input_dtypes": ["Float"],
            "state": "completed" if done else "scheduled",
            "retired": done,
            "is_p2p": p2p,
        }
    )


def dump(collectives, stacks, only_active):
    status = {"last_enqueued_collective": len(entries), "last_completed_collective": sum(e["retired"] for e in entries)}
    return pickle.dumps({"pg_status": {"0": status}, **({"entries": entries} if collectives else {})})


def block_on_the_device():
    os.read(os.pipe()[0], 1)


group = Group()
world = types.SimpleNamespace(
    default_pg=group,
    pg_names={group: "0"},
    pg_group_ranks={group: {member: member for member in range(size)}},
    pg_backend_config={group: "cuda:nccl"},
)


def install(**c10d):
    native = types.SimpleNamespace(_dump_nccl_trace=dump, _dump_fr_trace=dump)
    sys.modules["torch"] = types.SimpleNamespace(
        __version__="2.9.0", _C=types.SimpleNamespace(_distributed_c10d=native)
    )
    sys.modules["torch.distributed.distributed_c10d"] = types.SimpleNamespace(**c10d)
