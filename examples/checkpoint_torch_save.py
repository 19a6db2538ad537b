"""DDP with torch.save: rank 0 writes the checkpoints, and a pre-emption loses no step.

regroup --nproc-per-node 2 --max-restarts 3 --run-dir /tmp/run examples/checkpoint_torch_save.py --step-time 0.1

Stop it with Ctrl-C or SIGTERM, or kill a rank, and run the same command again. The final weights are those of an
undisturbed job, to the last bit.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import regroup


def batch(step: int) -> torch.Tensor:
    return torch.randn(64, 16, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)

    latest = regroup.latest_checkpoint()
    if latest is not None:
        state = torch.load(latest.path / "state.pt")
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])

    model = DistributedDataParallel(network)
    # DDP regroups its sums after one backward pass. With that done here, a resumed step rounds as any other does.
    model(batch(0)).sum().backward()

    for step in range(1 if latest is None else latest.step + 1, args.steps + 1):
        inputs = batch(step)
        loss = nn.functional.mse_loss(model(inputs), inputs.cos())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.step_time)
        regroup.report({"loss": loss}, step=step)

        stop = regroup.should_stop()
        if dist.get_rank() == 0 and (stop or step % args.save_every == 0 or step == args.steps):
            with regroup.checkpoint(step, metrics={"loss": loss}, ranks=[0]) as folder:
                torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")
            print(f"saved step {step}: loss {loss.item():.4f}")
        if stop:
            return

    if dist.get_rank() == 0:
        args.weights.write_text(json.dumps({name: value.tolist() for name, value in network.state_dict().items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--step-time", type=float, default=0.0, help="seconds to add to each step")
    parser.add_argument("--weights", type=Path, default=Path("weights.json"), help="file for the final weights")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments)
    dist.barrier()
    dist.destroy_process_group()
