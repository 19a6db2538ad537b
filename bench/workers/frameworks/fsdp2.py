"""FSDP2 with distributed checkpoints. It resumes from its own last one."""

import os

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

import shared
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
model = shared.Model()
for part in (model.layers, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())


def state() -> dict[str, object]:
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))


done = max(map(int, os.listdir(shared.FOLDER)), default=0)
if done:
    saved = state()
    dcp.load(saved, checkpoint_id=f"{shared.FOLDER}/{done}")
    set_state_dict(model, optimizer, **saved)
data = shared.Tokens()
mine = range(4 * done * dist.get_world_size() + dist.get_rank(), len(data), dist.get_world_size())
loader = torch.utils.data.DataLoader(data, batch_size=4, sampler=mine, num_workers=shared.LOADER_WORKERS)
for step, batch in enumerate(loader, done + 1):
    model(**batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    shared.stepped(step)
    if step % shared.SAVE_EVERY == 0:
        dcp.save(state(), checkpoint_id=f"{shared.FOLDER}/{step}")
