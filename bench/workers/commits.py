"""Saves FIRST checkpoints of one small file, and prints how long each of the next COUNT takes."""

import json
import random
import sys
import time

import regroup

first, count = map(int, sys.argv[1:])
times = []
for step in range(first + count):
    began = time.perf_counter()
    with regroup.checkpoint(step, metrics={"score": random.random()}) as folder:
        (folder / "weights").write_bytes(bytes(1024))
    times.append((time.perf_counter() - began) * 1000)
print("times", json.dumps(times[first:]))
