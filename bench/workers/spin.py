"""The probe's worst case: pure Python, which never gives up the GIL, in a rank with eight process groups."""

import json
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

import regroup

dist.init_process_group("gloo")
for group in [dist.new_group() for _ in range(7)]:
    dist.all_reduce(torch.ones(1), group=group)
(probe,) = sys._current_frames().keys() - {threading.get_ident()}
probe_clock = time.pthread_getcpuclockid(probe)

began, used = time.perf_counter(), time.clock_gettime(probe_clock)
while time.perf_counter() - began < 4:
    pass
share = (time.clock_gettime(probe_clock) - used) / (time.perf_counter() - began)

began = time.perf_counter()
for step in range(200):
    regroup.report({"loss": 0.5, "lr": 0.1}, step)
report = (time.perf_counter() - began) / 200
os.write(1, f"measured {json.dumps({'share': 100 * share, 'report': 1e6 * report})}\n".encode())
