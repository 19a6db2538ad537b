"""Hugging Face's Trainer on a small GPT-2. It resumes from its own last checkpoint."""

import os

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import shared
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

# On a CPU, Trainer resumes with map_location="cpu:0", which torch does not know.
torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)


class Stepped(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        shared.stepped(state.global_step)


arguments = TrainingArguments(
    output_dir=shared.FOLDER,
    max_steps=10_000,
    per_device_train_batch_size=4,
    save_steps=shared.SAVE_EVERY,
    save_total_limit=2,
    dataloader_num_workers=shared.LOADER_WORKERS,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    report_to="none",
)
config = GPT2Config(vocab_size=128, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=shared.Tokens(), callbacks=[Stepped()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(shared.FOLDER))
