"""A state with no torch in it. The job runs until the file `finish` exists, and a rank fails on `fail.RANK`."""

import argparse
import os
import pickle
import time

import regroup

parser = argparse.ArgumentParser()
parser.add_argument("--megabytes", type=float, default=0)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--own", action="store_true")
options = parser.parse_args()
rank, size, attempt = (int(os.environ.get(name, "0")) for name in ("RANK", "WORLD_SIZE", "REGROUP_ATTEMPT"))


class Counter:
    count, owner = 0, rank if options.own else None
    ballast = bytearray(int(options.megabytes * 2**20))

    def state_dict(self):
        return {"count": self.count, "owner": self.owner, "ballast": pickle.PickleBuffer(self.ballast)}

    def load_state_dict(self, state):
        vars(self).update(state)


counter = Counter()
first = None
for step in regroup.steps(options.steps, {"counter": counter}):
    assert counter.count == step and counter.owner in (rank, None), vars(counter)
    assert counter.ballast[-1:] in (b"", bytes([step % 256]))
    counter.count += 1
    counter.ballast[-1:] = bytes([counter.count % 256])[: len(counter.ballast)]
    first = step if first is None else first
    time.sleep(0.05)
    regroup.barrier()
    print(f"attempt {attempt} rank {rank} of {size} pid {os.getpid()} from {first} made {step - first + 1}.\n", end="")
    if os.path.exists(f"fail.{rank}"):
        os.remove(f"fail.{rank}")
        raise ValueError("asked to fail")
print(f"ended with {counter.count}")
