"""Says all that it can find out about how it was started."""

import atexit
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import mine
import standin
from helpers import attempt, fail_until, rank, say


def child(queue):
    queue.put(os.environ["RANK"])


def through(method):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    process = context.Process(target=child, args=(queue,))
    process.start()
    process.join()
    return queue.get()


def steady(variables):
    changing = ("MASTER_PORT", "RESTART_COUNT", "ERROR_FILE", "STACK_FILE", "ATTEMPT", "PROBE_PID", "TORCH_STORE")
    return {name: "" if name.endswith(changing) else value for name, value in variables}


def words(name):
    return Path("/proc/self", name).read_text().split("\0")[:-1]


if __name__ == "__main__":
    same = {
        "argv": [sys.argv, getattr(sys, "orig_argv", None), words("cmdline")],
        "main": [__file__, __spec__ and __spec__.name, sys.modules["__main__"].child is child],
        "path": [sys.path, os.getcwd()],
        "stack": [frame.name for frame in traceback.extract_stack()],
        "environment": steady(os.environ.items()),
        "shown": steady(word.split("=", 1) for word in words("environ")),
        "handlers": [str(signal.getsignal(number)).split(" at ")[0] for number in range(1, 32)],
        "signals": [list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), signal.set_wakeup_fd(-1)],
        "process": [os.getsid(0) == os.getpid(), os.nice(0), os.sched_getscheduler(0), gc.isenabled()],
        "descriptors": [len(os.listdir("/proc/self/fd")), os.readlink("/proc/self/fd/0")],
        "streams": [[s.name, s.encoding, s.write_through, s.isatty(), s.seekable()] for s in (sys.stdout, sys.stderr)],
        "threads": [thread.name for thread in threading.enumerate()],
        "children": [through("fork"), through("spawn")],
    }
    say(same=same, mine=mine.version, importers=[standin.pid, standin.later().pid], random=random.random())
    # Neither closed nor flushed, and in a cycle with this module's functions.
    unclosed = open(f"unclosed.{attempt}.{rank}", "w")
    unclosed.write("flushed at exit")
    # Without it, whether Python flushes such a file depends on when it last collected.
    gc.collect()
    atexit.register(lambda: print("handler of", sys.modules["__main__"].__name__))
    fail_until(0)
    if attempt == 0 and rank == 0:
        Path("mine.py").write_text("version = 'second, and longer'")
    sys.exit(3 if attempt == 0 and rank == 0 else 0)
