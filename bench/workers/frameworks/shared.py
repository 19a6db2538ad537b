"""What the framework workers share: data, a small model, and the line that each rank prints after its first step."""

import json
import os
import signal
import sys
import time

import torch

#: Where a worker keeps its checkpoints.
FOLDER = sys.argv[1]
SAVE_EVERY = 40
LOADER_WORKERS = 2
_stepped = False
_faults: list[int] = []
signal.signal(signal.SIGUSR2, lambda number, _: _faults.append(number))


class Tokens(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens = torch.randint(128, (16,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": tokens, "labels": tokens}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(128, 32)
        self.layers = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 128))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.layers(self.embedding(input_ids))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def stepped(step: int) -> None:
    """Call it after each step. The pause stands for a device's work, and keeps the fault away from any save."""
    global _stepped
    if not _stepped:
        _stepped = True
        said = {"rank": int(os.environ["RANK"]), "pid": os.getpid(), "step": 1000 * time.time()}
        os.write(1, f"stepped {json.dumps(said)}\n".encode())
    if step % SAVE_EVERY == SAVE_EVERY // 4:
        os.write(1, b"between saves\n")
    time.sleep(0.05)
    if _faults:
        raise ValueError("a fault in the user's code")
