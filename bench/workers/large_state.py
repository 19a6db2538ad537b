"""
A DDP job with a large state, on `regroup.steps` or with periodic saves. Each rank notes every step that it ends.

A step updates the whole state with a fused AdamW, and waits out the rest of its time, as it would for a device. Only
the gradients of a small head are summed: gloo on a few cores could not sum them all in that time.
"""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("mode", choices=["plain", "snapshots", "saves"])
parser.add_argument("--megabytes", type=int, default=256)
parser.add_argument("--pause", type=float, default=0.15)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--steps", type=int, default=10**9)
options = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
head = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
# With its two moments, each tensor makes 12 MB. They are the rank's own, as shards are, so no copy is shared out.
body = nn.ParameterList(torch.zeros(2**20) for _ in range(round(options.megabytes / 12)))
gradient = torch.full((2**20,), 0.01)
optimizer = torch.optim.AdamW([*head.parameters(), *body], fused=True)
state = {"head": head, "body": body, "optimizer": optimizer}
notes = os.open("steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def with_saves() -> Iterator[int]:
    """The usual way: each rank writes its file, and a marker names the step once all have."""
    marker = Path("latest")
    start = int(marker.read_text()) if marker.exists() else 0
    if start:
        saved = torch.load(f"state-{start // options.save_every % 2}-{rank}.pt")
        for name, value in state.items():
            value.load_state_dict(saved[name])
    for step in range(start, options.steps):
        if step > start and step % options.save_every == 0:
            began = time.time()
            path = f"state-{step // options.save_every % 2}-{rank}.pt"
            torch.save({name: value.state_dict() for name, value in state.items()}, path)
            dist.barrier()
            if rank == 0:
                Path("next").write_text(str(step))
                os.replace("next", marker)
                print(f"saved in {time.time() - began}", flush=True)
        yield step


def chosen_steps() -> Iterator[int]:
    if options.mode == "snapshots":
        import regroup

        return regroup.steps(options.steps, state)
    return with_saves() if options.mode == "saves" else iter(range(options.steps))


for step in chosen_steps():
    head(torch.randn(32, 64)).square().mean().backward()
    for parameter in body:
        parameter.grad = gradient
    time.sleep(options.pause)
    optimizer.step()
    optimizer.zero_grad()
    os.write(notes, f"{rank} {os.getpid()} {step} {1000 * time.time()}\n".encode())
