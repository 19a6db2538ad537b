"""DDP or FSDP2 with everything that has state. It prints each step that it begins at, and a digest of its weights."""

import argparse
import hashlib
import os
import random
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

import regroup

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--crash-at", default="")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--ledger", help="a file that gets the digest before every step")
for flag in ("fsdp", "loader", "decay", "inner", "fused", "compile"):
    parser.add_argument(f"--{flag}", action="store_true")
options = parser.parse_args()

on_gpu = os.environ.get("REGROUP_TEST_DEVICE") == "cuda"
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}" if on_gpu else "cpu")
if on_gpu:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(device)
dist.init_process_group(os.environ.get("REGROUP_TEST_BACKEND", "gloo"))
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

torch.manual_seed(0)
width = options.width
layers = [nn.Linear(16, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1)]
network = nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
inputs = torch.randn(168, 16)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
if options.fsdp:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.01)
if options.compile:
    torch.compile(torch.sin, backend="eager")(inputs)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **({"fused": True} if options.fused else {}))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
torch.manual_seed(rank + 1)
random.seed(rank)
np.random.seed(rank)
noise = np.random.default_rng(rank)
state = {"model": network if options.inner else model, "optimizer": optimizer, "scheduler": scheduler, "noise": noise}
scaler = torch.amp.GradScaler(device.type, growth_interval=5) if hasattr(torch.amp, "GradScaler") else None
if scaler and not options.fsdp:
    state["scaler"] = scaler
else:
    scaler = None


def batches():
    while not options.loader:
        yield data[torch.randint(len(data), (8,))]
    while True:
        yield from loader
        loader.sampler.set_epoch(loader.sampler.epoch + 1)


if options.loader:
    from torchdata.stateful_dataloader import StatefulDataLoader

    state["loader"] = loader = StatefulDataLoader(data, 8, sampler=DistributedSampler(data), num_workers=2)


def digest():
    values = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in network.parameters())
    return hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in values)).hexdigest()[:16]


first = True
for step, (x, y) in zip(regroup.steps(options.steps, state), batches()):
    if first:
        print(f"rank {rank} of {dist.get_world_size()} pid {os.getpid()} begins at {step} with {digest()}\n", end="")
        first = False
    if options.ledger:
        with open(options.ledger, "a") as ledger:
            ledger.write(f"{os.environ['REGROUP_ATTEMPT']} {rank} {step} {digest()}\n")
    if options.decay:
        network[4].weight.data.mul_(0.999)
    jitter = random.random() + np.random.rand() + noise.random()
    loss = nn.functional.mse_loss(model(x.to(device) + jitter / 100), y.to(device))
    (scaler.scale(loss) if scaler else loss).backward()
    time.sleep(options.pause)
    if options.crash_at.split(",")[attempt : attempt + 1] == [str(step)] and rank == dist.get_world_size() - 1:
        if attempt % 2:
            raise ValueError(f"bad batch at step {step}")
        os.kill(os.getpid(), signal.SIGKILL)
    if (step + 1) % options.accumulate == 0:
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad(set_to_none=not options.compile)
        scheduler.step()
    regroup.report({"loss": loss})
print(f"rank {rank} ends with {digest()}\n", end="")
dist.destroy_process_group()
