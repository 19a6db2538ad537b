"""The backend and the device of the tests' PyTorch scripts."""

import os

import torch

backend = os.environ.get("REGROUP_TEST_BACKEND", "gloo")
kind = os.environ.get("REGROUP_TEST_DEVICE", "cpu")


def open_device():
    """This rank's device. It is not opened at import, since a warm template could not fork after that."""
    if kind != "cuda":
        return torch.device(kind)
    rank, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if count < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL refuses two ranks of one host on one GPU, so they pose as hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % count)
    return torch.device("cuda", rank % count)


def finish():
    """Waits for the collectives that have been called. On a GPU the calls themselves do not."""
    if kind == "cuda":
        torch.cuda.synchronize()
