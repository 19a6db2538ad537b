"""Under the launcher it trains, crashes once, and checks what comes back. Given a folder, it checks every snapshot."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch

import regroup

device = "cpu" if len(sys.argv) > 1 else os.environ.get("REGROUP_TEST_DEVICE", "cpu")


def odd_values(step):
    base = torch.arange(24.0, device=device).reshape(2, 3, 4) + step
    return {
        "transposed": base.permute(2, 0, 1),
        "gaps": base[:, ::2],
        "expanded": base[0, 0, :1].expand(5),
        "offset": base[1],
        "half": base.bfloat16(),
        "flags": base > 9,
        "conjugate": torch.complex(base, base).conj(),
        "empty": base[:0],
        "scalar": base.sum(),
        "sparse": base.cpu().to_sparse(),
        "array": np.arange(6).reshape(2, 3).T + step,
        "tied": [base, base],
    }


def check_odd(found, step):
    for name, value in odd_values(step).items():
        torch.testing.assert_close(found[name], value, rtol=0, atol=0)
    assert found["tied"][0] is found["tied"][1] and not found["transposed"].is_contiguous()


def check_weights(weights, step):
    for name, tensor in weights.items():
        assert (tensor == step).all(), f"{name} is torn at step {step}"


class Odd:
    step = 0

    def state_dict(self):
        return {"step": self.step, **odd_values(self.step)}

    def load_state_dict(self, state):
        self.step = state["step"]
        check_odd(state, self.step)


class Stepper(torch.optim.Optimizer):
    """Like fused optimizers it leaves the version alone, and it has fp32 state for a bf16 parameter."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(1)
            self.state[parameter].setdefault("sum", torch.full((8192,), 2.0**-12, device=device)).add_(1)


if len(sys.argv) > 1:
    folders = list(Path(sys.argv[1]).glob("*-step-*"))
    for folder in folders:
        state, step = regroup.load(folder), int(folder.name.rpartition("-")[2])
        check_odd(state["odd"], step)
        check_weights(state["weights"], step)
    print(len(folders), "are whole")
    sys.exit()

weights = torch.nn.ParameterDict(
    {name: torch.zeros(2**20, dtype=torch.bfloat16) for name in ("stepped", "early", "late")}
)
weights.to(device)
optimizer, odd = Stepper([weights["stepped"]], {}), Odd()
named = {"python": random.Random(0), "numpy": np.random.RandomState(0), "torch": torch.Generator().manual_seed(0)}
is_restart = os.environ["REGROUP_ATTEMPT"] != "0"

for step in regroup.steps(200, {"weights": weights, "optimizer": optimizer, "odd": odd, **named}):
    if is_restart:
        is_restart = False
        check_weights(weights, step)
        assert optimizer.state[weights["stepped"]]["sum"][0] == step + 2.0**-12
        assert named["numpy"].rand() == np.random.RandomState(0).rand(step + 1)[-1]
        print("restored from step", step)
    named["numpy"].rand()
    # One is written before the optimizer from the start, and the other only from a later step on.
    weights["early"].data.add_(1)
    if step >= 20:
        weights["late"].data.add_(1)
    optimizer.step()
    if step < 20:
        weights["late"].data.add_(1)
    odd.step += 1
    torch.ones(2**22).sum()
    if step == 100 and os.environ["REGROUP_ATTEMPT"] == "0":
        os._exit(1)
