"""Plays one of its arguments in each attempt, in their order. It needs three ranks."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch._dynamo  # DDP would import it between two collectives, in a time that varies from rank to rank.
import torch.distributed as dist
from testdevice import backend, finish, open_device

import regroup

rank = int(os.environ["RANK"])
fault = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
device = open_device()
tensor = torch.ones(4, device=device)


def next_batch():
    time.sleep(600)


def start(steps=5):
    dist.init_process_group(backend)
    for _ in range(steps):
        dist.all_reduce(tensor)
    finish()


def on_rank(culprit, action):
    if rank == culprit:
        action()
    dist.all_reduce(tensor)
    finish()


def none():
    start()


def uneven():
    """Healthy: the ranks run out of batches in turn, and rank 1 exits while rank 0 still gathers from rank 2."""
    start(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device), find_unused_parameters=True)
    with model.join():
        for _ in range(1 + rank):
            with model.no_sync():
                model(tensor).sum().backward()
            model(tensor).sum().backward()
    if backend == "gloo":
        dist.monitored_barrier()
    dist.all_gather_object([None] * 3, rank)
    if rank == 2:
        time.sleep(4)
    dist.gather(tensor, [tensor.clone() for _ in range(3)] if rank == 0 else None)


def sleep():
    start()
    on_rank(2, next_batch)


def lock():
    start()
    held = threading.Lock()
    held.acquire()
    on_rank(0, held.acquire)


def ddp():
    start(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device))
    for step in range(9):
        if step == 4 and rank == 1:
            next_batch()
        model(tensor).sum().backward()


def exchange():
    for _ in range(7):
        if rank == 1:
            dist.send(tensor, 2)
        if rank == 2:
            dist.recv(tensor, 1)


def after_sends():
    start()
    exchange()
    on_rank(2, next_batch)


def ddp_after_sends():
    """With no recorder, and a late rank whose counter is not the lowest."""
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    start(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device))
    for step in range(9):
        if step == 4:
            exchange()
            if rank == 2:
                next_batch()
        model(tensor).sum().backward()


def ddp_with_own_size():
    os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "0"
    ddp()


def debug_detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    sleep()


def handle():
    start()
    if rank == 1:
        next_batch()
    dist.all_reduce(tensor, async_op=True).wait()


def threaded():
    thread = threading.Thread(target=sleep)
    thread.start()
    thread.join()


def torch_timeout():
    start()
    group = dist.new_group(timeout=timedelta(seconds=3))
    if rank == 1:
        next_batch()
    dist.all_reduce(tensor, group=group)


def brief_torch_timeout():
    start()
    group = dist.new_group(timeout=timedelta(seconds=60))
    dist.barrier(group)
    if rank == 2:
        next_batch()
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.5)
    group.allreduce([tensor], options).wait()


def stopped():
    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)

    start()
    on_rank(1, freeze)


def gil():
    def hold_gil():
        ctypes.PyDLL(None).sleep(600)

    start()
    on_rank(2, hold_gil)


def no_init():
    if rank == 1:
        next_batch()
    start()


def no_store():
    if rank == 0:
        next_batch()
    start()


def torch_init_timeout():
    if rank == 2:
        next_batch()
    dist.init_process_group(backend, timeout=timedelta(seconds=4))


def exit_before_init():
    if rank != 2:
        start()


def exit_before_new_group():
    start()
    if rank != 2:
        dist.new_group()


def exit_early():
    start()
    on_rank(1, sys.exit)


def exit_slowly():
    """Python's shutdown closes the rank's sockets, and then outlasts the patience of its peers' failures."""

    class Slow:
        def __del__(self):
            for descriptor in connected:
                libc.shutdown(descriptor, 2)
            libc.sleep(4)
            libc._exit(0)

    start()
    libc, room = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    connected = [one for one in range(3, 256) if libc.getpeername(one, room, ctypes.byref(ctypes.c_int(128))) == 0]
    if rank == 1:
        sys.slow = Slow()
    on_rank(1, sys.exit)


def exit_unnoticed():
    def leave_sockets_open():
        if os.fork() == 0:
            time.sleep(600)
        os._exit(0)

    start()
    on_rank(2, leave_sockets_open)


def mismatch():
    start()
    if rank == 1:
        dist.broadcast(tensor, 0)
    else:
        dist.all_reduce(tensor)


def thread_mismatch():
    def save():
        dist.broadcast(torch.ones(4, device=open_device()), 0)
        finish()

    start()
    if rank == 1:
        threading.Thread(target=save, name="Saver").start()
        time.sleep(0.3)
    dist.barrier()


def one_in_torch():
    start()
    dist.all_reduce(tensor) if rank == 1 else regroup.barrier()


def one_saves():
    start()
    if rank == 0:
        with regroup.checkpoint(5):
            pass
    dist.all_reduce(tensor)


def other_size():
    start()
    dist.all_reduce(tensor.repeat(2) if rank == 0 else tensor)


def skips_backward():
    start(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device))
    for _ in range(3 if rank == 2 else 4):
        model(tensor).sum().backward()
    dist.barrier()


def chain():
    start()
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 2:
        next_batch()
    dist.all_reduce(tensor, group=second if rank == 1 else first)


def cycle():
    start()
    groups = [dist.new_group(sorted([first, (first + 1) % 3])) for first in range(3)]
    dist.barrier(groups[rank])


def pipeline():
    start()
    if rank == 0:
        next_batch()
    dist.recv(tensor, rank - 1)


def all_inside():
    start()
    dist.broadcast(tensor, (rank + 1) % 3)


def lingers_in_finally():
    start()
    try:
        on_rank(1, lambda: int("a bad batch"))
    finally:
        dist.destroy_process_group()
        if rank == 1:
            time.sleep(600)


def lingers_then_raises():
    def leave():
        dist.destroy_process_group()
        time.sleep(4)
        raise ValueError("a late word")

    start()
    on_rank(2, leave)


def lingers():
    def leave():
        dist.destroy_process_group()
        next_batch()

    start()
    on_rank(1, leave)


def leave_then_exit():
    dist.destroy_process_group()
    time.sleep(1)
    sys.exit(3)


def peers_exit_at_once():
    start()
    try:
        on_rank(1, leave_then_exit)
    except RuntimeError:
        os._exit(7)


def peers_exit_from_wait():
    start()
    if rank == 2:
        leave_then_exit()
    try:
        dist.all_reduce(tensor, async_op=True).wait()
    except RuntimeError:
        sys.exit(7)


def peers_raise_their_own():
    start()
    if rank == 1:
        leave_then_exit()
    try:
        dist.all_reduce(tensor, async_op=True).wait()
    except RuntimeError as error:
        raise ValueError("the step failed") from error


def segfault():
    def read_null():
        ctypes.string_at(0)

    start()
    on_rank(1, read_null)


globals()[fault]()
finish()
