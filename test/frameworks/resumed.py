"""Trainer or Lightning, with no word of resuming. It prints where it begins, and a digest of its weights."""

import argparse
import hashlib
import os
import signal
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--pause", type=float, default=0.02)
parser.add_argument("--crash-at", default="")
parser.add_argument("--version")
options = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

torch.manual_seed(0)
inputs = torch.randn(160 * size, 16)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
network = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Dropout(0.1), nn.Linear(128, 128), nn.Linear(128, 1))
begun = []


def digest():
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in network.parameters())).hexdigest()[:16]


def in_step(step):
    if not begun:
        begun.append(step)
        print(f"rank {rank} of {size} pid {os.getpid()} begins at {step} with {digest()}\n", end="")
    time.sleep(options.pause)
    if options.crash_at.split(",")[attempt : attempt + 1] == [str(step)] and rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def collate(rows):
    """In the rank's own process it is random, as a masking collator is."""
    x, y = torch.utils.data.default_collate(rows)
    return {"x": x if options.workers else x + torch.rand_like(x) / 100, "labels": y}


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(self.network(x), labels)}

    class Steps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            in_step(state.global_step)

    args = TrainingArguments(
        output_dir="out",
        num_train_epochs=options.epochs,
        learning_rate=0.01,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=4,
        logging_steps=7,
        save_steps=12,
        dataloader_num_workers=options.workers,
        use_cpu=True,
        ddp_backend="gloo" if size > 1 else None,
        ddp_find_unused_parameters=False,
        ddp_bucket_cap_mb=0,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    held_out = torch.utils.data.Subset(data, range(24))
    trainer = Trainer(Model(), args, collate, data, held_out, callbacks=[Steps()])
    if options.version:
        sys.modules["transformers"].__version__ = options.version
    return trainer.train().training_loss


def with_lightning():
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            in_step(self.global_step)
            return nn.functional.mse_loss(self.network(batch["x"]), batch["labels"])

        def validation_step(self, batch):
            self.log("held_out", nn.functional.mse_loss(self.network(batch["x"]), batch["labels"]), sync_dist=True)

        def on_train_epoch_start(self):
            self.optimizers().param_groups[0]["weight_decay"] *= 2

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    trainer = L.Trainer(
        strategy=L.pytorch.strategies.DDPStrategy(bucket_cap_mb=0.01) if size > 1 else "auto",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=size // int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=options.epochs,
        accumulate_grad_batches=2,
        val_check_interval=0.5,
        default_root_dir="out",
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    L.pytorch.__version__ = options.version or L.pytorch.__version__
    loader = DataLoader(
        data, 8, shuffle=True, collate_fn=collate, num_workers=options.workers, persistent_workers=options.workers > 0
    )
    trainer.fit(Model(), loader, DataLoader(torch.utils.data.Subset(data, range(24)), 8, collate_fn=collate))
    return trainer.callback_metrics["held_out"].item()


loss = with_trainer() if options.framework == "trainer" else with_lightning()
print(f"rank {rank} ends with {digest()} and {loss}\n", end="")
