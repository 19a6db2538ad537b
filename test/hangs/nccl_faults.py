"""Plays the fault that its argument names, on the stand-in for NCCL. It needs three ranks."""

import sys
import time

import standin
from standin import block_on_the_device, call, mode, rank, record

import regroup


def start(steps=5, backends="cuda:nccl", version="2.9.0"):
    standin.world.pg_backend_config[standin.group] = backends
    standin.install(version, _world=standin.world)
    for _ in range(steps):
        record("all_reduce", done=True)
    regroup.barrier()


def next_batch():
    time.sleep(600)


def wait_in(name, parts=(), seconds=None):
    finish = record(name, done=False, parts=parts)
    block_on_the_device(seconds)
    finish()


def late():
    start()
    next_batch() if rank == 0 else wait_in("all_reduce")


def late_in_c():
    start()
    block_on_the_device() if rank == 0 else wait_in("all_reduce")


def receive(steps):
    start(steps)
    wait_in("recv 1<-0") if rank == 1 else next_batch()


def two_counters():
    receive(5)


def equal_counters():
    receive(1)


def overtaken():
    start()
    if rank == 1:
        record("recv 1<-0", done=False)
    record("all_reduce", done=True)
    block_on_the_device() if rank == 1 else next_batch()


def batches():
    start()
    if rank == 0:
        next_batch()
    record("coalesced", done=True, parts=[f"send {rank}->0"])
    wait_in("coalesced", ["send 1->2", "recv 1<-0"] if rank == 1 else ["recv 2<-1"])


def blocking_wait():
    mode.blocking_wait = True
    late()


def stuck_driver():
    mode.stuck_driver = True
    late()


def no_recorder():
    mode.recording = False
    late()


def not_counted():
    mode.counting = False
    start(0, "cpu:mpi,cuda:mpi")
    next_batch() if rank == 0 else call("gather", None)


def mismatch():
    start(0)
    record("_all_gather_base" if rank else "all_gather", done=True)
    wait_in(["_reduce_scatter_base", "all_reduce_barrier", "reduce_scatter"][rank])


def mismatch_after_a_send():
    start()
    if rank < 2:
        record("recv 1<-0" if rank else "send 0->1", done=True)
    wait_in("broadcast" if rank == 1 else "all_reduce")


def exit_early():
    start()
    if rank != 0:
        wait_in("all_reduce")


def exit_unsent():
    start()
    if rank == 0:
        record("send 0->1", done=True)
    if rank == 1:
        record("recv 1<-0", done=True)
        wait_in("recv 1<-0")


def one_in_regroup():
    start()
    regroup.broadcast(None) if rank == 2 else wait_in("all_reduce")


# The rest are healthy. Each has a wait that lasts longer than a proof takes.
SLOW = 5


def slow_gather():
    call("gather", 0 if rank == 1 else SLOW)
    call("scatter", SLOW if rank == 1 else 0)


def mixed_backends():
    start(5, "cpu:gloo,cuda:nccl", "2.7.1")
    slow_gather()


def custom_backend():
    mode.counting = False
    start(0, "cpu:custom")
    slow_gather()


def level_counters():
    """Rank 1 has made one more send than the others, and one collective less."""
    start(5, "cpu:gloo", "2.7.1")
    call("gather" if rank == 1 else "scatter", SLOW)


def batch_with_one_peer_done():
    start()
    if rank == 0:
        time.sleep(SLOW)
    if rank == 1:
        wait_in("coalesced", ["send 1->2", "recv 1<-0"], SLOW)
    else:
        record("coalesced", done=True, parts=["send 0->1" if rank == 0 else "recv 2<-1"])


def receive_behind_a_kernel():
    start()
    if rank == 0:
        record("send 0->1", done=True)
    if rank == 1:
        wait_in("recv 1<-0", seconds=SLOW)


def slow_rank_and_stuck_driver():
    mode.stuck_driver = True
    start()
    time.sleep(SLOW) if rank == 0 else wait_in("all_reduce", seconds=SLOW)


def busy_uncounted():
    mode.counting = False
    start(0, "cpu:mpi")
    for _ in range(SLOW * 4):
        call("all_reduce", 0.25)


globals()[sys.argv[1]]()
