"""A DDP job with short steps, in which rank 0 stops once for `--seconds`: to work, or because it hangs."""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

STEP_SECONDS = 0.1
STEADY_STEPS = 200


def compute(seconds: float) -> None:
    """It leaves most of a core to the other jobs."""
    matrix = torch.ones(200, 200)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        matrix @ matrix
        time.sleep(0.003)


def compile_in_child(seconds: float) -> None:
    code = f"import time\nend = time.monotonic() + {seconds}\nwhile time.monotonic() < end:\n"
    subprocess.run([sys.executable, "-c", f"{code} sum(range(100_000)); time.sleep(0.005)"], check=True)


def save_slowly(seconds: float) -> None:
    """At 100 kB/s."""
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in range(int(seconds)):
            file.write(bytes(100_000))
            time.sleep(1)


class Samples(Dataset[int]):
    def __init__(self, load: Callable[[], None]) -> None:
        self.load = load

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        self.load()
        return index


def in_loader(load: Callable[[], None]) -> None:
    list(DataLoader(Samples(load), num_workers=2))


def deadlock() -> None:
    threading.Event().wait()


def poll() -> None:
    while not Path("never").exists():
        time.sleep(0.1)


PAUSES: dict[str, Callable[[float], object]] = {
    "evaluation": compute,
    "evaluation-on-all": compute,
    "compilation": compile_in_child,
    "save": save_slowly,
    "loader": lambda seconds: in_loader(lambda: compute(seconds)),
    "service": lambda seconds: time.sleep(seconds / 2),
    "deadlock": lambda _: deadlock(),
    "deadlock-on-all": lambda _: deadlock(),
    "deadlock-in-loader": lambda _: in_loader(deadlock),
    "poll": lambda _: poll(),
    "gil": lambda _: ctypes.PyDLL(None).pause(),
    "stopped": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
}


def train(pause: str, seconds: float) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for step in range(STEADY_STEPS + 20):
        if step == STEADY_STEPS and (dist.get_rank() == 0 or pause.endswith("-on-all")):
            print(f"paused at {time.time() * 1000:.0f}")
            PAUSES[pause](seconds)
        model(torch.ones(8)).sum().backward()
        time.sleep(STEP_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("pause", choices=PAUSES)
    parser.add_argument("--seconds", type=float, default=240)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    train(args.pause, args.seconds)
    dist.destroy_process_group()
