"""Each function is one case of launch.test.ts, named on the command line."""

import atexit
import multiprocessing
import os
import pickle
import socket
import sys
import time

import regroup


def raises(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def rank():
    return int(os.environ["RANK"])


def results():
    offset, queue = 10, multiprocessing.Queue()
    atexit.register(print, "the caller's handler")

    def work(queue, scale):
        print(f"héllo from {rank()}")
        queue.put(b"x" * 1000)
        atexit.register(print, "a rank's handler")
        return {"value": offset + scale * regroup.broadcast(rank() + 1) + rank()}

    before = dict(os.environ)
    for backend in ("static", "c10d"):
        assert regroup.launch(work, (queue, 2), 2, rdzv_backend=backend) == [{"value": 12}, {"value": 13}]
        assert [len(queue.get(timeout=60)) for _ in range(2)] == [1000, 1000]
    assert regroup.launch(sys.exit, num_processes=1) == [None]
    assert dict(os.environ) == before
    raises(ChildProcessError, lambda: os.waitpid(-1, os.WNOHANG))


def parameters():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def work():
        print("a line")
        return [os.environ[name] for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "ACCELERATE_MIXED_PRECISION")]

    options = {"rdzv_id": "job7", "log_line_prefix_template": "<${rank}>", "run_dir": "here"}
    assert regroup.launch(work, (), 1, "BF16", port, **options) == [[port, "job7", "bf16"]]
    assert os.path.exists("here/result.json")
    for word, bad in {
        "num_processes": {"num_processes": None},
        "node_rank": {"node_rank": 1},
        "mixed_precision": {"mixed_precision": "fp7"},
        "rdzv-backend": {"rdzv_backend": "zookeeper"},
        "no-such-option": {"no_such_option": 2},
    }.items():
        error = raises(ValueError, lambda bad=bad: regroup.launch(work, **{"num_processes": 2, **bad}))
        assert word in str(error), error


def restarts():
    def work(queue):
        if rank() == 0 and queue.get(timeout=60):
            raise RuntimeError("not yet")
        return os.environ["TORCHELASTIC_RESTART_COUNT"]

    queue = multiprocessing.Queue()
    for fails in (True, True, True, False):
        queue.put(fails)
    assert regroup.launch(work, (queue,), 2, max_restarts=3, monitor_interval=0.01) == ["3", "3"]


def failures():
    def work():
        if rank() % 2 == 0:
            raise RuntimeError("Even ranks fail.")
        time.sleep(1000)

    error = raises(Exception, lambda: regroup.launch(work, num_processes=3, monitor_interval=0.01))
    assert type(error) is regroup.ChildFailedError
    assert error.ranks[0] in (0, 2) and "Even ranks fail." in str(error) and ", in work" in str(error), error
    assert str(pickle.loads(pickle.dumps(error))) == str(error)

    error = raises(type(error), lambda: regroup.launch(lambda: rank() and os.kill(os.getpid(), 9), num_processes=2))
    culprit, failure = error.get_first_failure()
    assert (culprit, failure.local_rank, failure.exitcode) == (1, 1, -9) and "SIGKILL" in str(error), error

    error = raises(type(error), lambda: regroup.launch(lambda: lambda: 0, num_processes=1))
    assert "cannot be pickled" in str(error), error

    def early():
        if os.environ["REGROUP_ATTEMPT"] == "0":
            regroup.barrier()
        sys.exit(3)

    raises(type(error), lambda: regroup.launch(early, num_processes=2, max_restarts=1, run_dir="early"))
    assert not os.path.exists("early/attempt_2"), "there is no free retry"


def devices():
    import bitsandbytes  # noqa: F401

    error = raises(RuntimeError, lambda: regroup.launch(print, num_processes=2))
    assert "Move `import bitsandbytes` into the function" in str(error), error
    del sys.modules["bitsandbytes"]
    import driver  # noqa: F401

    error = raises(RuntimeError, lambda: regroup.launch(print, num_processes=2))
    assert "/dev/zero is already open. Move `import driver`" in str(error), error


def waits():
    def work():
        print(f"waiting {os.getpid()}\n", end="")
        time.sleep(1000)

    raises(KeyboardInterrupt, lambda: regroup.launch(work, num_processes=2))


def trivial():
    assert regroup.launch(rank, num_processes=2) == [0, 1]


def torch_job():
    import numpy.random
    import torch
    import torch.distributed as dist
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    def work():
        dist.init_process_group("gloo")
        total = torch.tensor([rank() + 1.0])
        dist.all_reduce(total)
        dist.destroy_process_group()
        return total, torch.rand(500, 500).square().sum().item(), numpy.random.rand()

    # The caller's pool of threads is in use by the time that it forks.
    torch.rand(500, 500).square().sum()
    first, second = regroup.launch(work, num_processes=2)
    assert first[0].item() == 3 and first[1] != second[1] and first[2] != second[2]
    torch.manual_seed(1)
    numpy.random.seed(1)
    first, second = regroup.launch(work, num_processes=2, rdzv_backend="c10d")
    assert first == second
    assert "ZeroDivisionError" in str(raises(ChildFailedError, lambda: regroup.launch(lambda: 1 / 0, num_processes=2)))


globals()[sys.argv[1]]()
