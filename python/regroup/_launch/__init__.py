"""`regroup.launch`: runs a function on several ranks. A fork of the caller is their template."""

from __future__ import annotations

import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from .. import _command
from .._warm import procfs
from .._warm.procfs import fork
from . import devices, rank, supervisor

Result = TypeVar("Result")

_PRECISIONS = ("no", "fp8", "fp16", "bf16")


def launch(
    function: Callable[..., Result],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str | int | None = None,
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: Mapping[str, object] | None = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
    **options: object,
) -> list[Result]:
    """
    Calls `function(*args)` on each of `num_processes` ranks, and returns this node's results in rank order.

    The parameters are those of accelerate's `notebook_launcher`. `options` are further flags of the `regroup` command,
    as in `collective_timeout="5m"`. Raises `ChildFailedError` once the restarts are spent.
    """
    if not callable(function):
        raise TypeError(f"the first argument must be a function, not {type(function).__name__}")
    if not isinstance(num_processes, int) or num_processes < 1:
        raise ValueError(f"num_processes must be the number of ranks on this node, 1 or more, not {num_processes!r}")
    if not 0 <= node_rank < num_nodes:
        raise ValueError(f"node_rank must be below num_nodes, which is {num_nodes}, not {node_rank}")
    precision = str(mixed_precision).lower()
    if precision not in _PRECISIONS:
        raise ValueError(f"mixed_precision must be one of {', '.join(_PRECISIONS)}, not {mixed_precision!r}")
    args = tuple(args)
    devices.refuse_if_open()

    static = rdzv_backend == "static"
    flags = {
        "nproc_per_node": num_processes,
        "nnodes": num_nodes,
        "node_rank": node_rank if static else None,
        "master_addr": master_addr if static else None,
        "master_port": use_port if static else None,
        "rdzv_backend": rdzv_backend,
        "rdzv_endpoint": rdzv_endpoint or None,
        "rdzv_conf": ",".join(f"{key}={value}" for key, value in (rdzv_conf or {}).items()) or None,
        "rdzv_id": rdzv_id,
        "max_restarts": max_restarts,
        "monitor_interval": monitor_interval,
        "tee": 3 if log_line_prefix_template else None,
        **options,
    }
    # accelerate looks for the last three in the ranks.
    variables = {
        "PYTHON_EXEC": sys.executable,
        "ACCELERATE_MIXED_PRECISION": precision,
        "MIXED_PRECISION": precision,
        "FORK_LAUNCHED": "1",
    }
    if log_line_prefix_template:
        variables["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = log_line_prefix_template
    name = re.sub(r"\W", "", getattr(function, "__name__", "")) or "function"
    command = [*_command.find(), "run", *_arguments(flags), "--module", name]

    with tempfile.TemporaryDirectory(prefix="regroup-launch-") as scratch:
        folder = Path(scratch)
        status, stderr_tail = _run(command, variables, lambda: function(*args), folder)
        if status == 0:
            return rank.collect(name, folder)
        if status == 2:
            raise ValueError(stderr_tail.strip())
        from . import failure

        printed = stderr_tail.strip() or f"the supervisor exited with {status}"
        if status != 1:
            raise failure.ChildFailedError(name, {"message": printed})
        raise failure.read(name, folder / "verdict.json", printed)


def _arguments(flags: Mapping[str, object]) -> list[str]:
    given = {f"--{key.replace('_', '-')}": value for key, value in flags.items() if value is not None}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items() if value is not False]


def _run(command: list[str], variables: dict[str, str], work: Callable[[], object], folder: Path) -> tuple[int, str]:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with suppress(OSError, ValueError):
                stream.flush()
    procfs.end_openmp_threads()
    for_template, for_supervisor = socket.socketpair()
    with for_template, for_supervisor:
        template = fork()
        if template == 0:
            rank.serve(for_template, for_supervisor, work, folder)
        try:
            for_template.close()
            variables = {**os.environ, **variables, "REGROUP_CALLER": f"{for_supervisor.fileno()}:{folder}"}
            return supervisor.run(command, variables, for_supervisor.fileno())
        finally:
            # The fork leads a process group only once it has called `setsid`, so both are signalled.
            for kill in (os.kill, os.killpg):
                with suppress(OSError):
                    kill(template, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(template, 0)
