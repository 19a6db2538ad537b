"""Plays one fault in each attempt, on rank 1 of a framework's own loop. The faults are the arguments."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


def bad_sample():
    raise KeyError("no such label")


def read_shard():
    time.sleep(600)


class Samples(Dataset):
    def __init__(self, fault):
        self.fault, self.calls = fault, 0

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.calls += 1
        if self.calls == 6 and os.environ["RANK"] == "1":
            self.fault()
        return {"x": torch.ones(4)}


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def trainer(fault):
    from transformers import Trainer, TrainingArguments

    settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "dataloader_num_workers": 1}
    arguments = TrainingArguments("out", per_device_train_batch_size=1, **settings)
    Trainer(model=Model(4, 1), args=arguments, train_dataset=Samples(fault)).train()


def lightning(fault):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(4, 1)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    loop = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False)
    loop.fit(Module(), DataLoader(Samples(fault), num_workers=1))


def stateful(fault):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dist.init_process_group("gloo")
    for _ in StatefulDataLoader(Samples(fault), num_workers=1):
        dist.barrier()


def save_on_error():
    try:
        trainer(bad_sample)
    except KeyError:
        dist.barrier()


def held_lock():
    from filelock import SoftFileLock

    dist.init_process_group("gloo")
    with SoftFileLock("cache.lock") if dist.get_rank() == 0 else open(os.devnull):
        dist.barrier()
        if dist.get_rank() == 1:
            SoftFileLock("cache.lock").acquire()
        dist.barrier()


faults = {
    "trainer_saves_on_error": save_on_error,
    "lightning_hangs": lambda: lightning(read_shard),
    "stateful_raises": lambda: stateful(bad_sample),
    "stateful_hangs": lambda: stateful(read_shard),
    "held_lock": held_lock,
}
faults[sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]]()
