"""Healthy patterns that look like hangs. Each lasts longer than the limit, its one argument. It needs four ranks."""

import os
import sys
import time

import torch
import torch.distributed as dist
from testdevice import backend, finish, open_device

import regroup

limit = float(sys.argv[1])
device = open_device()
dist.init_process_group(backend)
rank = dist.get_rank()
pair = dist.new_group([0, 1])
tensor = torch.ones(4, device=device)
steps, pause = 15, limit / 10


def busy_pair():
    for _ in range(steps if rank < 2 else 0):
        time.sleep(pause)
        dist.all_reduce(tensor, group=pair)


def pipeline():
    """The last stage waits for three that are each well within the limit, and the counters drift apart."""
    if rank > 0:
        dist.recv(tensor, rank - 1)
        finish()
    if rank < 3:
        time.sleep(limit / 2)
        dist.send(tensor, rank + 1)


def busy_sends():
    # torch 2.1 does not count sends, so brief ones cannot be seen.
    if torch.__version__ < "2.2":
        return
    for _ in range(steps if rank < 2 else 0):
        time.sleep(pause)
        (dist.isend(tensor, 1) if rank == 0 else dist.irecv(tensor, 0)).wait()


def busy_pair_and_regroups_barrier():
    busy_pair()
    regroup.barrier()


def asynchronous():
    early = dist.all_reduce(tensor, async_op=True) if rank > 0 else None
    time.sleep(1.5 * limit)
    (early or dist.all_reduce(tensor, async_op=True)).wait()


def loader():
    for batch in torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4, num_workers=1):
        dist.all_reduce(batch.to(device))


def pause_together():
    time.sleep(1.5 * limit)


def declared():
    if rank == 0:
        with regroup.section("eval"):
            time.sleep(1.5 * limit)


for pattern in (
    pipeline,
    busy_sends,
    busy_pair,
    busy_pair_and_regroups_barrier,
    asynchronous,
    loader,
    pause_together,
    declared,
):
    dist.barrier()
    pattern()
    dist.barrier()

# The test suspends the job here, twice, while the others wait for rank 0.
for turn in range(2):
    if rank == 0:
        time.sleep(limit / 3)
        print(f"suspend {turn}")
        while not os.path.exists(f"resumed{turn}"):
            time.sleep(0.02)
        time.sleep(limit / 10)
    dist.barrier()

if rank == 0:
    time.sleep(1.5 * limit)
    print("worked on alone")
