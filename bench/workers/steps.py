"""Times the steps of a DDP job. Rank 0 prints the median, and the share of a core that Regroup's probe took."""

import json
import os
import statistics
import sys
import threading
import time

import torch
import torch.distributed as dist


def probe_time() -> float:
    """The probe's is the only thread of Python's besides this one."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(128, 256)


def step(model: torch.nn.Module) -> float:
    began = time.perf_counter()
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
    return time.perf_counter() - began


for _ in range(100):
    step(model)
used = probe_time()
times = [step(model) for _ in range(500)]
measured = {"step": 1000 * statistics.median(times), "probe": 100 * (probe_time() - used) / sum(times)}
if dist.get_rank() == 0:
    os.write(1, f"measured {json.dumps(measured)}\n".encode())
del model
dist.destroy_process_group()
