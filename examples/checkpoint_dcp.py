"""torch.distributed.checkpoint: every rank writes its share, and a job of another size can resume from it.

regroup --nproc-per-node 2 --run-dir /tmp/run examples/checkpoint_dcp.py --steps 20
regroup --nproc-per-node 3 --run-dir /tmp/run examples/checkpoint_dcp.py --steps 40
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import regroup


def train(steps: int, save_every: int) -> None:
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def state() -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments}

    def say(what: str) -> None:
        if dist.get_rank() == 0:
            print(f"{what}: the weights sum to {sum(p.sum().item() for p in model.parameters()):.6f}")

    done = 0
    if latest := regroup.latest_checkpoint():
        loaded = state()
        dcp.load(loaded, checkpoint_id=latest.path)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        done = latest.step
        say(f"loaded step {done}")

    for step in range(done + 1, steps + 1):
        inputs = torch.randn(32, 8)
        loss = (model(inputs) - inputs.abs()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        regroup.report({"loss": loss}, step=step)

        stop = regroup.should_stop()
        if stop or step % save_every == 0 or step == steps:
            with regroup.checkpoint(step, metrics={"loss": loss}) as folder:
                dcp.save(state(), checkpoint_id=folder)
            say(f"saved step {step}")
        if stop:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.steps, arguments.save_every)
    dist.destroy_process_group()
