"""Ways in which scripts use PyTorch's store. Each attempt plays one argument, and all but the last then fail."""

import multiprocessing
import os
import random
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
HOST, PORT = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
OTHER_PORT = int(os.environ["OTHER_PORT"])
ATTEMPT = int(os.environ["REGROUP_ATTEMPT"])
PATIENCE = timedelta(seconds=60)
# torch 2.1 can deadlock in destroy_process_group if gloo's thread is the last to let go of a tensor.
TENSORS = []


def mark(name):
    Path(f"{ATTEMPT}.{name}").touch()


def wait_for(name):
    while not Path(f"{ATTEMPT}.{name}").exists():
        time.sleep(0.01)


def total(group=None):
    one = torch.ones(1)
    TENSORS.append(one)
    dist.all_reduce(one, group=group)
    return one.item()


def join(**options):
    dist.init_process_group("gloo", rank=RANK, world_size=SIZE, timeout=PATIENCE, **options)
    assert total() == SIZE


def client():
    store = dist.TCPStore(HOST, PORT, timeout=PATIENCE)
    assert store.add(f"seen by {RANK}", 1) == 1, "the store is the last attempt's"
    join()


def own_server():
    store = dist.TCPStore(HOST, PORT, SIZE, RANK == 0, PATIENCE)
    store.set(f"from {RANK}", "hello")
    assert store.get("from 0") == b"hello"
    join()


def given_port():
    join(init_method=f"tcp://localhost:{os.environ['GIVEN_PORT']}")


def other_port():
    join(init_method=f"tcp://127.0.0.1:{OTHER_PORT}")


def other_variables():
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(OTHER_PORT))
    join()


def other_address():
    os.environ["MASTER_ADDR"] = "127.0.0.2"
    join()


def other_server():
    join(store=dist.TCPStore(host_name=HOST, port=OTHER_PORT, world_size=SIZE, is_master=RANK == 0, timeout=PATIENCE))


def busy_port():
    """The port's holder may be another job's store."""
    if RANK > 0:
        return
    with socket.create_server(("127.0.0.1", OTHER_PORT)):
        os.environ["MASTER_PORT"] = str(OTHER_PORT)
        try:
            dist.init_process_group("gloo", timeout=timedelta(seconds=1))
        except RuntimeError as error:
            assert "already in use" in str(error), error
        else:
            raise AssertionError("it joined")


def without_rank_0():
    join()
    if RANK == 0:
        Path(f"{ATTEMPT}.pid").write_text(str(os.getpid()))
        mark("leaving")
        mark("done.0")
        os._exit(0)
    wait_for("leaving")
    while Path("/proc", Path(f"{ATTEMPT}.pid").read_text()).exists():
        time.sleep(0.01)
    assert total(dist.new_group(list(range(1, SIZE)))) == SIZE - 1


def folds(options=dict, keep=False):
    kept = []
    for fold in range(4):
        join(**options())
        assert total(dist.new_group()) == SIZE
        if keep:
            kept.append(dist.distributed_c10d._get_default_store())
        if RANK == fold % SIZE:
            wait_for(f"left.{fold}.{(RANK + 1) % SIZE}")
            time.sleep(0.05)
        dist.destroy_process_group()
        mark(f"left.{fold}.{RANK}")


def folds_on_other_port():
    folds(lambda: {"init_method": f"tcp://127.0.0.1:{OTHER_PORT}"})


def folds_on_kept_store():
    folds(lambda: {"init_method": f"tcp://127.0.0.1:{OTHER_PORT}"}, keep=True)


def folds_on_given_store():
    folds(lambda: {"store": dist.TCPStore(HOST, PORT, SIZE, RANK == 0, PATIENCE)})


def stages():
    """As a wrapper that runs one script after another."""
    for stage in range(2):
        time.sleep(0.1 * stage * (RANK == 0))
        child = multiprocessing.get_context("fork").Process(target=join)
        child.start()
        child.join()
        assert child.exitcode == 0


def unknown_torch():
    torch.version.__version__ = "3.0.0"
    join()
    assert dist.TCPStore(HOST, PORT).port != PORT
    dist.barrier()


def same_answers():
    """Seeded calls to the launcher's store and to torch's own."""
    if RANK > 0:
        return
    server = dist.TCPStore(HOST, 0, None, True)
    ours, theirs = (dist.TCPStore(HOST, port, timeout=PATIENCE) for port in (PORT, server.port))
    pick = random.Random(7).choice
    texts, counters, values = ["a", "b", "é"], ["n", "m"], ["", "x", "xy", b"\0\xff", "z" * 70_000]
    calls = {
        "set": lambda: pick([(pick(texts), pick(values)), (pick(counters), pick([" 12abc", "-3", "+4"]))]),
        "append": lambda: (pick(texts), pick(values)),
        "compare_set": lambda: (pick(texts), pick(values), pick(values)),
        "add": lambda: (pick(counters), pick([0, 1, -5, 2**63 - 1])),
        "delete_key": lambda: (pick(texts + counters + ["q"]),),
        "multi_set": lambda: (texts[:2], [pick(values), pick(values)]),
        "check": lambda: (pick([[], ["q"], texts, counters]),),
        "num_keys": tuple,
        "list_keys": tuple,
        "queue_push": lambda: ("q", pick(values)),
        "queue_pop": lambda: ("q", False),
        "queue_len": lambda: ("q",),
        "barrier": lambda: ("gate", 1),
        "get": lambda: (written(),),
        "multi_get": lambda: ([written(), written()],),
        "wait": lambda: pick([([written()], PATIENCE)] * 9 + [(["never"], timedelta(milliseconds=5))]),
    }

    def written():
        key = pick(texts)
        for store in (ours, theirs):
            store.append(key, "")
        return key

    def answer(store, name, args):
        try:
            result = getattr(store, name)(*args)
        except RuntimeError as error:
            return type(error)
        return sorted(result) if name == "list_keys" else result

    for _ in range(1000):
        name = pick([name for name in calls if hasattr(ours, name)])
        args = calls[name]()
        assert answer(ours, name, args) == answer(theirs, name, args), (name, args)


habits = sys.argv[1:]
globals()[habits[ATTEMPT]]()
mark(f"done.{RANK}")
for rank in range(SIZE):
    wait_for(f"done.{rank}")
os._exit(0 if ATTEMPT == len(habits) - 1 or RANK != SIZE - 1 else 9)
