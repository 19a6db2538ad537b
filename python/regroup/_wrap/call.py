"""Stands in for `torch.distributed.run.run`, in a tool that goes on once its job has ended."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import command, variables

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
#: The tool has placed its job, so Slurm's values must not take the place of these, even at their defaults.
_ALWAYS_GIVEN = ("nnodes", "node_rank")


def run(args: Namespace) -> None:
    """Returns, or raises what torchrun would."""
    errors = sys.modules["torch.distributed.elastic.multiprocessing.api"]
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with tempfile.TemporaryDirectory(prefix="regroup-wrap-") as folder:
        verdict = Path(folder, "verdict.json")
        line = [*command(), *_arguments(args)]
        process = subprocess.Popen(line, env={**variables(), "REGROUP_WRAP_VERDICT": str(verdict)})
        with process, _passing_on_stops(process):
            status = process.wait()
        if status == 2:
            raise ValueError("Regroup has refused this job, for the reason that it gave above")
        if status > 128:
            stop = signal.Signals(status - 128)
            raise errors.SignalException(f"Process {os.getpid()} got signal: {stop.value}", sigval=stop)
        if status != 0:
            from .._launch import failure

            raise failure.read(args.training_script, verdict, f"the supervisor exited with {status}")


def _arguments(args: Namespace) -> list[str]:
    """The command line that `args` stands for. Tools add values of their own, and leave some of torchrun's as None."""
    flags = []
    for action in sys.modules["torch.distributed.run"].get_args_parser()._actions:
        value = getattr(args, action.dest, None)
        if not action.option_strings or value is None or value is False:
            continue
        flag = f"--{action.dest.replace('_', '-')}"
        if action.nargs == 0:
            flags += [flag] if value else []
        elif str(value) != str(action.default) or action.dest in _ALWAYS_GIVEN:
            if isinstance(value, list):
                value = ",".join(each.replace(",", ",,") for each in value)
            flags.append(f"{flag}={value}")
    # `torch.distributed.launch` gives the local rank as an argument.
    legacy = [] if getattr(args, "use_env", True) else ["--local-rank=${local_rank}"]
    return [*flags, "--", str(args.training_script), *legacy, *map(str, args.training_script_args)]


@contextmanager
def _passing_on_stops(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Each becomes SIGTERM: the supervisor may have got the signal too, and would take it for a second Ctrl-C."""
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: process.terminate()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
