"""Lightning on a tiny regression. It knows nothing of Regroup, downloads nothing, and runs under torchrun too.

regroup --nproc-per-node 2 --max-restarts 3 examples/lightning_fit.py --out /tmp/lightning --crash-at 25,55
"""

import argparse
import os
import signal
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="lightning-output", help="folder for the checkpoints and logs")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--step-time", type=float, default=0.0, help="seconds to add to each step")
    parser.add_argument("--crash-at", default="", help="for each attempt, the step at which a rank crashes: 25,55")
    parser.add_argument("--save-on-sigterm", action="store_true", help="save a checkpoint when the job is stopped")
    parser.add_argument("--weights", type=Path, help="a file for the final weights, as text")
    return parser.parse_args()


class Regression(L.LightningModule):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self.network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.crash_if_due(self.global_step + 1)
        time.sleep(self.options.step_time)
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.network(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)

    def crash_if_due(self, step: int) -> None:
        """The last rank raises in the first attempt, is killed in the second, and so on."""
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        due = self.options.crash_at.split(",")[attempt : attempt + 1] == [str(step)]
        if due and self.global_rank == self.trainer.world_size - 1:
            if attempt % 2 == 0:
                raise ValueError(f"bad batch at step {step}")
            os.kill(os.getpid(), signal.SIGKILL)


class SaveOnSigterm(L.Callback):
    """Saving needs every rank, so it would hang after an exception that only one of them raised."""

    def on_exception(self, trainer: L.Trainer, _module: L.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            trainer.save_checkpoint(os.path.join(trainer.default_root_dir, "last.ckpt"))
            trainer.print(f"saved step {trainer.global_step}")


def main() -> None:
    options = parse_arguments()
    L.seed_everything(0)
    inputs = torch.randn(32768, 16)
    loader = DataLoader(TensorDataset(inputs, torch.sin(inputs).sum(dim=1, keepdim=True)), batch_size=32, num_workers=2)
    saves = ModelCheckpoint(options.out, every_n_train_steps=options.save_every, save_last=True)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    trainer = L.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", "1")) // devices,
        max_steps=options.steps,
        default_root_dir=options.out,
        callbacks=[saves, SaveOnSigterm()] if options.save_on_sigterm else [saves],
    )
    model = Regression(options)
    trainer.fit(model, loader, ckpt_path="last")
    trainer.print(f"ended at step {trainer.global_step}")
    if options.weights and trainer.is_global_zero:
        options.weights.write_text(str([parameter.tolist() for parameter in model.parameters()]))


if __name__ == "__main__":
    main()
