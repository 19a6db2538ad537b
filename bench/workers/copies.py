"""Prints how long each snapshot of a state of so many MB holds up a loop that does nothing else."""

import sys
import time

import torch

import regroup

buffers = torch.nn.Module()
for number in range(int(sys.argv[1]) // 4):
    buffers.register_buffer(f"b{number}", torch.ones(2**20))

ended = time.perf_counter()
for step in regroup.steps(10**9, {"buffers": buffers}):
    held = 1000 * (time.perf_counter() - ended)
    print(f"step {step} held {held}", flush=True)
    time.sleep(1)
    ended = time.perf_counter()
