"""A DDP job on `regroup.steps`. It has no code to save or to resume, and ends with the same weights after any crash.

regroup --nproc-per-node 4 --max-restarts 3 examples/steps.py --crash-at 25,55,85
regroup --nproc-per-node 4 examples/steps.py
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import regroup


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--step-time", type=float, default=0.05, help="seconds to add to each step")
    parser.add_argument("--crash-at", default="", help="for each attempt, the step at which a rank is killed: 25,55,85")
    parser.add_argument("--weights", type=Path, help="a file for the final weights, as text")
    return parser.parse_args()


def crash_if_due(step: int, crash_at: str) -> None:
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if crash_at.split(",")[attempt : attempt + 1] == [str(step)] and dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def train(args: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    for step in regroup.steps(args.steps, {"model": model, "optimizer": optimizer}):
        inputs = torch.randn(64, 16, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        time.sleep(args.step_time)
        crash_if_due(step, args.crash_at)
        optimizer.step()
        regroup.report({"loss": loss})

    if dist.get_rank() == 0:
        weights = str([parameter.tolist() for parameter in network.parameters()])
        print(f"the weights' digest is {hashlib.sha256(weights.encode()).hexdigest()[:16]}")
        if args.weights:
            args.weights.write_text(weights)


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # The model must be gone before its process group: with gloo, freeing them in the other order can deadlock.
    train(args, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
