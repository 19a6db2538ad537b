"""Plays one fault in each attempt, with the standard library alone. The faults are the arguments."""

import asyncio
import concurrent.futures as futures
import contextlib
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time

import regroup

stuck = f"stuck{os.environ['TORCHELASTIC_RESTART_COUNT']}"


def bad_batch():
    raise IndexError("no such token")


def read_shard():
    open(stuck, "w").close()
    time.sleep(600)


def start_the_deadline():
    while not os.path.exists(stuck):
        time.sleep(0.02)
    regroup.report()


def handle(handler):
    try:
        bad_batch()
    except IndexError:
        handler()


def exit_in_finally():
    try:
        bad_batch()
    finally:
        sys.exit(1)


def raise_system_exit():
    try:
        bad_batch()
    except IndexError:
        raise SystemExit(1) from None


def exit_after_a_caught_exit():
    with contextlib.suppress(SystemExit):
        handle(sys.exit)
    sys.exit(3)


def exit_after_handler():
    handle(lambda: time.sleep(0.2))
    sys.exit(3)


def barrier_in_handler():
    handle(regroup.barrier) if os.environ["RANK"] == "1" else regroup.broadcast(1)


def bad_flag():
    import argparse

    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float)
    parser.parse_args(["--rate=fast"])


def task_groups():
    async def rollout():
        bad_batch()

    async def group(task):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.sleep(600))
            tasks.create_task(task)

    asyncio.run(group(group(rollout())))


def in_pool(work, kind):
    if kind == "multiprocessing":
        return multiprocessing.get_context("spawn").Pool(2).apply(work)
    pool = futures.ProcessPoolExecutor(2) if kind == "processes" else futures.ThreadPoolExecutor(2)
    pool.submit(work).result()


def on_thread(work, name="Prefetcher"):
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def empty_queue():
    threading.excepthook = lambda _: None
    on_thread(bad_batch).join()
    queue.Queue().get(timeout=0.01)


def own_error():
    on_thread(bad_batch).join()
    raise ValueError("the rate is negative")


def own_chain():
    try:
        bad_batch()
    except IndexError as error:
        raise ValueError("the step failed") from error


def command():
    subprocess.run([sys.executable, "-c", "import no_such_module"])
    subprocess.run([sys.executable, __file__, *["bad_batch"] * len(sys.argv)], check=True)


def deep(work, depth=400):
    """Calls `work` through a package whose frames alone pass every limit, with one frame of ours in their midst."""
    package = {}
    source = "def a(work, n): return b(work, n) if n else work()\ndef b(work, n): return a(work, n - 1)"
    exec(compile(source, f"/site-packages/{'long/' * 40}package.py", "exec"), package)
    package["a"](lambda: work(package["a"], depth // 2), depth // 2)


def raise_deep(depth=400):
    def collate(call, depth):
        call(dict().popitem, depth)

    deep(collate, depth)


def hang_deep():
    def collate(call, depth):
        open(stuck, "w").close()
        call(threading.Event().wait, depth)

    deep(collate)


def hang_beside_a_monitor():
    def monitor():
        time.sleep(600)

    done = threading.Event()
    on_thread(lambda: (read_shard(), done.set()))
    on_thread(monitor, "Monitor")
    done.wait()


def hang_on_a_lock():
    lock = threading.Lock()

    def fill():
        with lock:
            read_shard()

    on_thread(fill)
    while True:
        with lock:
            pass


def hang_polling():
    batches = queue.Queue()
    on_thread(lambda: batches.put(read_shard()))
    while batches.empty():
        time.sleep(600)


faults = {
    "shallow": lambda: raise_deep(40),
    "sys_exit": lambda: handle(lambda: sys.exit(3)),
    "os_exit": lambda: handle(lambda: os._exit(1)),
    "builtin_exit": lambda: handle(lambda: exit(1)),
    "raise_in_executor": lambda: in_pool(bad_batch, "processes"),
    "raise_in_pool": lambda: in_pool(bad_batch, "multiprocessing"),
    "hang_in_executor": lambda: in_pool(read_shard, "processes"),
    "hang_in_pool": lambda: in_pool(read_shard, "multiprocessing"),
    "hang_in_future": lambda: in_pool(read_shard, "threads"),
    "hang_in_join": lambda: on_thread(read_shard).join(),
}

if __name__ == "__main__":
    fault = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
    if fault.startswith("hang"):
        on_thread(start_the_deadline)
    (faults.get(fault) or globals()[fault])()
