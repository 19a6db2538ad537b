"""Plays one fault on real PyTorch in each attempt, always on rank 1. The faults are the arguments."""

import contextlib
import ctypes
import logging
import os
import queue
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, Dataset
from torch.utils.file_baton import FileBaton

rank = int(os.environ["RANK"])
# It outlives each collective: torch 2.1 can abort at exit if gloo's thread is the last to let go of a tensor.
gradients = torch.ones(64)


def bad_batch():
    raise IndexError("no such token")


def read_shard():
    time.sleep(600)


def hold_gil():
    ctypes.PyDLL(None).sleep(600)


def read_null():
    ctypes.string_at(0)


def train(fault=lambda: None):
    for step in range(6):
        if (rank, step) == (1, 4):
            fault()
        dist.all_reduce(gradients)


class Samples(Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if (rank, index) == (1, 3):
            self.fault()
        return index


def load(fault):
    for _ in DataLoader(Samples(fault), num_workers=2):
        dist.all_reduce(torch.ones(1))


@contextlib.contextmanager
def on_error(handler):
    try:
        yield
    except IndexError:
        handler()
        raise


def handle(handler):
    with on_error(handler):
        train(bad_batch)


def prefetch(fault):
    batches = queue.Queue()

    def produce():
        fault()
        batches.put(1)

    threading.Thread(target=produce, name="Prefetcher", daemon=True).start()
    batches.get()


def full_disk(group=None):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if rank == 1:
                raise OSError(28, "No space left on device")
            return super().write_data(plan, planner)

    dcp.save({f"weight{rank}": torch.ones(2)}, storage_writer=Writer("checkpoint"), process_group=group)


def full_disk_in_a_subgroup():
    group = dist.new_group([1])
    if rank == 1:
        full_disk(group)
    dist.barrier()


def missing_key():
    dcp.save({"weight": torch.ones(2)}, checkpoint_id="saved")
    dcp.load({"bias" if rank == 1 else "weight": torch.ones(2)}, checkpoint_id="saved")


def after_compiling():
    """The probe's hooks neither break a graph nor are compiled themselves."""
    world = dist.group.WORLD
    torch.compile(lambda x: functional.all_reduce(x, "sum", world) + 1, backend="eager", fullgraph=True)(torch.ones(1))
    torch.compile(lambda x: (dist.barrier(), x + 1), backend="eager")(torch.ones(1))
    compiled = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert __file__ in compiled and not any(path.endswith("/_handling.py") for path in compiled), compiled
    train(bad_batch)


def hang_inside_a_fallback():
    try:
        open("no such checkpoint")
    except FileNotFoundError:
        train(read_shard)


def hang_after_a_harmless_death():
    thread = threading.Thread(target=bad_batch, name="Metrics")
    thread.start()
    thread.join()
    train(threading.Event().wait)


def hang_at_a_new_epoch():
    def restart_loader():
        try:
            next(iter(()))
        except StopIteration:
            read_shard()

    train(restart_loader)


def stale_lock():
    dist.barrier()
    time.sleep(0.3 * rank)
    open("build.lock", "w").close()
    FileBaton("build.lock").wait()


def swallowed():
    try:
        train(bad_batch)
    except Exception:
        logging.exception("training failed")


def healthy():
    for _ in range(3):
        try:
            bad_batch()
        except IndexError:
            logging.exception("skipping a batch")
            dist.barrier()
        train()
    try:
        bad_batch()
    except IndexError:
        sys.exit(0)


faults = {
    "raise_in_worker": lambda: load(bad_batch),
    "kill_worker": lambda: load(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "segfault_in_worker": lambda: load(read_null),
    "hang_in_worker": lambda: load(read_shard),
    "gil_in_worker": lambda: load(hold_gil),
    "hang_in_thread": lambda: train(lambda: prefetch(read_shard)),
    "raise_in_thread": lambda: train(lambda: prefetch(bad_batch)),
    "barrier_in_handler": lambda: handle(dist.barrier),
    "smaller_in_handler": lambda: handle(lambda: dist.all_reduce(torch.ones(1))),
    "larger_in_handler": lambda: handle(lambda: dist.all_reduce(torch.ones(999))),
    "functional_in_handler": lambda: handle(lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 1),
    "hang_in_handler": lambda: handle(read_shard),
    "exit_in_handler": lambda: handle(lambda: sys.exit(0)),
}

if __name__ == "__main__":
    fault = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
    dist.init_process_group("gloo")
    (faults.get(fault) or globals()[fault])()
