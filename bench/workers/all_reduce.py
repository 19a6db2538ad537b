"""Prints the milliseconds of gloo's all-reduce of float32, for each size in bytes that it is given."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rounds, *sizes = map(int, sys.argv[1:])
medians = []
for size in sizes:
    values = torch.empty(size // 4)
    times = []
    for _ in range(2 * rounds):
        values.fill_(dist.get_rank() + 0.5)
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        dist.barrier()
        times.append(1000 * (time.perf_counter() - began))
    medians.append(statistics.median(times[rounds:]))
if dist.get_rank() == 0:
    print("medians", json.dumps(medians))
dist.destroy_process_group()
