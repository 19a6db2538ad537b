"""Lightning with DDP. It resumes from its own last checkpoint."""

import os

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import lightning
import shared
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = shared.Model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        shared.stepped(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
saving = ModelCheckpoint(shared.FOLDER, every_n_train_steps=shared.SAVE_EVERY, save_last=True)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=10_000, default_root_dir=shared.FOLDER, callbacks=[saving]
)
loader = torch.utils.data.DataLoader(shared.Tokens(), batch_size=4, num_workers=shared.LOADER_WORKERS)
trainer.fit(Module(), loader, ckpt_path="last")
