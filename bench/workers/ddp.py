"""A small DDP job that trains until it is killed. After its first step, each rank says when it passed each stage."""

import time

stages = {"script": time.time()}

import json  # noqa: E402
import os  # noqa: E402

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

stages["imports"] = time.time()
dist.init_process_group("gloo")
stages["group"] = time.time()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
stages["model"] = time.time()

while True:
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    if "step" not in stages:
        stages["step"] = time.time()
        times = {stage: 1000 * at for stage, at in stages.items()}
        os.write(1, f"stepped {json.dumps({'rank': dist.get_rank(), 'pid': os.getpid(), **times})}\n".encode())
    time.sleep(0.01)
