"""A plain DDP job that resumes from its own checkpoint. It knows nothing of Regroup, and runs under torchrun too.

regroup --nproc-per-node 4 --max-restarts 3 examples/ddp.py --out /tmp/crashed --crash-at 25,55,85
regroup --nproc-per-node 4 examples/ddp.py --out /tmp/undisturbed
cmp /tmp/crashed/weights.json /tmp/undisturbed/weights.json
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("ddp-output"), help="folder for the checkpoint and weights")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--step-time", type=float, default=0.0, help="seconds to add to each step")
    parser.add_argument("--crash-at", default="", help="for each attempt, the step at which a rank crashes: 25,55,85")
    return parser.parse_args()


def batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The data depends only on the step and the rank, so a resumed job sees what an undisturbed one does."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, 16, generator=generator).to(device)
    return inputs, torch.sin(inputs).sum(dim=1, keepdim=True)


def save(state: dict[str, object], path: Path) -> None:
    """Renames a finished file into place, so that a crash in the middle leaves the previous checkpoint."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def crash_if_due(step: int, crash_at: str) -> None:
    """Each attempt loses another rank in another way."""
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    due = crash_at.split(",")[attempt : attempt + 1] == [str(step)]
    if not due or dist.get_rank() != (attempt + 1) % dist.get_world_size():
        return
    if attempt % 3 == 0:
        raise ValueError(f"bad batch at step {step}")
    if attempt % 3 == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(3)


def train(args: argparse.Namespace, device: torch.device) -> None:
    leader = dist.get_rank() == 0

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint = args.out / "checkpoint.pt"
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        if leader:
            print(f"resuming after step {done}")
    model = DistributedDataParallel(network)
    # DDP reorders its buckets after the first backward pass, and with them the rounding of its sums. Doing that pass
    # here makes the first step after a restart equal, to the last bit, to the same step of an undisturbed job.
    model(batch(0, device)[0]).sum().backward()

    for step in range(done + 1, args.steps + 1):
        crash_if_due(step, args.crash_at)
        inputs, targets = batch(step, device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        time.sleep(args.step_time)
        if leader and step % args.save_every == 0:
            save({"step": step, "network": network.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
            print(f"step {step}: loss {loss.item():.4f}")

    if leader:
        weights = {name: tensor.tolist() for name, tensor in network.state_dict().items()}
        (args.out / "weights.json").write_text(json.dumps(weights))
        print(f"wrote {args.out / 'weights.json'}")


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
