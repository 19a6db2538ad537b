"""A loop on Accelerate. It knows nothing of Regroup, downloads nothing, and runs under torchrun too.

regroup --nproc-per-node 2 --max-restarts 3 examples/accelerate_loop.py --out /tmp/accelerate --crash-at 25,55
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("accelerate-output"), help="folder for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--step-time", type=float, default=0.0, help="seconds to add to each step")
    parser.add_argument("--crash-at", default="", help="for each attempt, the step at which a rank crashes: 25,55")
    return parser.parse_args()


def crash_if_due(step: int, crash_at: str, accelerator: Accelerator) -> None:
    """The last rank raises in the first attempt, is killed in the second, and so on."""
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if crash_at.split(",")[attempt : attempt + 1] == [str(step)] and accelerator.is_last_process:
        if attempt % 2 == 0:
            raise ValueError(f"bad batch at step {step}")
        os.kill(os.getpid(), signal.SIGKILL)


def save(accelerator: Accelerator, out: Path, step: int) -> None:
    """Renames a finished folder into place, so that a crash in the middle leaves the previous checkpoint the last."""
    accelerator.save_state(out / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (out / "partial").rename(out / f"step-{step}")
    accelerator.wait_for_everyone()


def train(options: argparse.Namespace, accelerator: Accelerator) -> None:
    set_seed(0)
    inputs = torch.randn(32768, 16)
    loader = DataLoader(TensorDataset(inputs, torch.sin(inputs).sum(dim=1, keepdim=True)), batch_size=32, num_workers=2)
    network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(network, optimizer, loader)

    step = max((int(path.name.removeprefix("step-")) for path in options.out.glob("step-*")), default=0)
    if step > 0:
        accelerator.load_state(options.out / f"step-{step}")
        accelerator.print(f"resuming after step {step}")
    while step < options.steps:
        for inputs, targets in accelerator.skip_first_batches(loader, step % len(loader)):
            step += 1
            crash_if_due(step, options.crash_at, accelerator)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            time.sleep(options.step_time)
            if step % options.save_every == 0:
                save(accelerator, options.out, step)
                accelerator.print(f"step {step}: loss {loss.item():.4f}")
            if step == options.steps:
                break
    accelerator.print(f"ended at step {step}")
    accelerator.free_memory()


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    # The model must be gone before its process group: with gloo, freeing them in the other order can deadlock.
    train(parse_arguments(), accelerator)
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
