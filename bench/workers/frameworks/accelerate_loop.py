"""A loop of one's own with Accelerate, on a small GPT-2. It resumes from its own last checkpoint."""

import os

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import shared
import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel

accelerator = Accelerator(cpu=True)
config = GPT2Config(vocab_size=128, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
loader = torch.utils.data.DataLoader(shared.Tokens(), batch_size=4, num_workers=shared.LOADER_WORKERS)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

done = max(map(int, os.listdir(shared.FOLDER)), default=0)
if done:
    accelerator.load_state(f"{shared.FOLDER}/{done}")
for step, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
    shared.stepped(step)
    if step % shared.SAVE_EVERY == 0:
        accelerator.save_state(f"{shared.FOLDER}/{step}")
