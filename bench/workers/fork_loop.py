"""The least that a warm restart can do: fork the ranks, wait for one to die, kill the rest, and fork again."""

import os
import runpy
import signal
import socket
import sys

os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", WORLD_SIZE=sys.argv[1])

import torch._dynamo  # noqa: E402, F401

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
while True:
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ["MASTER_PORT"] = str(free.getsockname()[1])
    ranks = set()
    try:
        for rank in range(int(sys.argv[1])):
            pid = os.fork()
            if pid == 0:
                os.environ["RANK"] = str(rank)
                try:
                    runpy.run_path(sys.argv[2], run_name="__main__")
                finally:
                    os._exit(1)
            ranks.add(pid)
        ranks.remove(os.wait()[0])
    finally:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        for pid in ranks:
            os.waitpid(pid, 0)
