"""Three jobs in one run folder, which between them store every kind of event. The argument says which job this is."""

import math
import os
import sys
import time
from pathlib import Path

import regroup


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def is_stored(text):
    return any(text in file.read_text() for file in Path("run/events").iterdir())


def save(step):
    with regroup.checkpoint(step) as folder:
        (folder / f"shard-{rank}.txt").write_text(f"state of step {step}")


def diverge(steps):
    for step in steps:
        regroup.report({"loss": math.nan}, step=step)


def roll_back():
    """Diverges, and then finds its newest checkpoint set aside and the next one damaged."""
    if regroup.latest_checkpoint() is None:
        for step in (1, 2):
            regroup.report({"loss": 1.0}, step=step)
            save(step)
        if rank == 0:
            next(Path("run/checkpoints").glob("*-step-2/shard-0.txt")).write_text("cut")
        regroup.report({"loss": 1.0}, step=3)
        diverge([4])
        save(4)
        diverge([5, 6])
        time.sleep(600)


def train():
    """Crashes, resumes from memory, diverges and recovers, diverges again, and hangs until it is stopped."""
    counter, is_first = Counter(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    for step in regroup.steps(30, {"counter": counter}):
        counter.count += 1
        time.sleep(0.02)
        regroup.barrier()
        if is_first and step == 20 and rank == 1:
            raise ValueError("bad batch")
    diverge([30, 31, 32])
    regroup.barrier()
    for step in range(33, 40):
        regroup.report({"loss": 1.0}, step=step)
    while not (is_stored('"Memory"') and is_stored('"LossRecovered"')):
        time.sleep(0.05)
    diverge([40, 41, 42])
    regroup.barrier()
    Path(f"hangs-{rank}").touch()
    if rank == 1:
        time.sleep(600)
    regroup.barrier()


def resume():
    counter = Counter()
    steps = regroup.steps(32, {"counter": counter})
    print(f"resumed at {counter.count}")
    for _ in steps:
        counter.count += 1


rank = int(os.environ["RANK"])
{"roll-back": roll_back, "train": train, "resume": resume}[sys.argv[1]]()
