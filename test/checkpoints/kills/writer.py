"""Resumes, checks every byte, and saves twice. KILL_STAGE says where rank KILL_RANK kills itself or the supervisor."""

import hashlib
import os
import signal
import sys
from pathlib import Path

import regroup

rank, size, run = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1]


def note(line):
    with open("ledger", "a") as ledger:
        ledger.write(line + "\n")


def shard(run, step, rank):
    return hashlib.sha256(f"{run} {step} {rank}".encode()).digest() * 2048


def whole(folder, step):
    """One file for each rank, all from one run."""
    files = sorted(folder.glob("*/*"))
    saver = files[0].name if files else None
    expected = [(folder / str(r) / str(saver), shard(saver, step, r)) for r in range(size)]
    return [(file, file.read_bytes()) for file in files] == expected


def stage(name):
    if os.environ.get("KILL_STAGE") == name and os.environ["KILL_RANK"] == str(rank):
        note(f"killed {run}")
        if os.environ["KILL_VICTIM"] == "supervisor":
            os.kill(int(Path("supervisor.pid").read_text()), signal.SIGKILL)
        else:
            os.kill(os.getpid(), signal.SIGKILL)


Path(f"rank-{rank}.pid").write_text(str(os.getpid()))
regroup.barrier()
latest = regroup.latest_checkpoint()
done = latest.step if latest else 0
note(f"resumed {run} {done}")
if rank == 0:
    for stored in Path("run/checkpoints").glob("*-step-*"):
        if not whole(stored, int(stored.name.split("-")[-1])):
            note(f"torn {stored}")

for step in (done + 1, done + 2):
    stage("before the save")
    with regroup.checkpoint(step, metrics={"score": step * 37 % 101 + step / 10}) as folder:
        stage("on entering")
        (folder / str(rank)).mkdir()
        with open(folder / str(rank) / run, "wb", buffering=0) as file:
            data = shard(run, step, rank)
            file.write(data[:30000])
            stage("in the middle of its file")
            file.write(data[30000:])
        stage("with its file written")
    note(f"committed {step}")
    stage("after the commit")
