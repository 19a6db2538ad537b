"""In each attempt, rank 0 hangs after the third step under the framework that the next argument names."""

import os
import sys
import time

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainerCallback, TrainingArguments

samples = [{"features": torch.ones(4)}] * 64
loader = torch.utils.data.DataLoader(samples, batch_size=2)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, features):
        return {"loss": self.layer(features).sum()}


def evaluate(step):
    if step == 3 and os.environ["RANK"] == "0":
        time.sleep(600)


def fsdp():
    dist.init_process_group("gloo")
    model = fully_shard(Model(), mesh=init_device_mesh("cpu", (2,)))
    for step, batch in enumerate(loader):
        model(**batch)["loss"].backward()
        evaluate(step)


def trainer():
    class Evaluate(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            evaluate(state.global_step)

    args = TrainingArguments("out", per_device_train_batch_size=2, use_cpu=True, ddp_backend="gloo", report_to="none")
    Trainer(model=Model(), args=args, train_dataset=samples, callbacks=[Evaluate()]).train()


def lit():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, step):
            evaluate(step)
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False).fit(Module(), loader)


def accelerated():
    accelerator = Accelerator(cpu=True)
    model, batches = accelerator.prepare(Model(), loader)
    for step, batch in enumerate(batches):
        accelerator.backward(model(**batch)["loss"])
        evaluate(step)


globals()[sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]]()
