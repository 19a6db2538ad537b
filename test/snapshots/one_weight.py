"""Trainer or Lightning on one rank, with one weight that counts the steps."""

import os
import signal
import sys
import time

import torch

is_first_attempt = os.environ["REGROUP_ATTEMPT"] == "0"
data = [{"x": 1.0}] * 20


def with_trainer():
    """It ends in the middle of an epoch, and crashes once after that."""
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": -self.weight.sum()}

    model = Model(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    settings = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    args = TrainingArguments("out", max_steps=5, use_cpu=True, disable_tqdm=True, report_to="none", **settings)
    loss = Trainer(model, args, train_dataset=data).train().training_loss
    if is_first_attempt:
        os._exit(1)
    print(f"rank 0 ends with {model.weight.item()} and {loss}")


def with_lightning():
    """Its checkpoints hold an average in place of the weight. It crashes in step 4, and gets SIGTERM in step 7."""
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            print(f"step {self.global_step} has {self.weight.item()}", flush=True)
            if self.global_step == 4 and is_first_attempt:
                os._exit(1)
            if self.global_step == 7:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.05)
            return -self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    callbacks = [L.pytorch.callbacks.EMAWeightAveraging(decay=0.5)]
    trainer = L.Trainer(max_epochs=-1, callbacks=callbacks, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(data))


with_trainer() if sys.argv[1] == "trainer" else with_lightning()
