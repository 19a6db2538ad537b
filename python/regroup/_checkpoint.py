"""Saving and finding checkpoints. The supervisor makes the folders and decides; a rank only writes in them."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import stat
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat, SupportsIndex

from . import _probe
from ._api import number
from ._errors import RegroupError

if TYPE_CHECKING:
    from ._link import Link
    from ._wire import Message

_ANSWERS = ("CheckpointFound", "SaveOpened", "SyncSave", "SaveCommitted", "SaveFailed")
_ids = itertools.count(1)


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint."""

    path: Path
    step: int
    metrics: dict[str, float]
    #: How many ranks the job had when it saved this. The first release did not store it.
    world_size: int | None = None


#: Outside the launcher, what this process saved last.
_unmanaged: Checkpoint | None = None


def _ask(link: Link, tag: str, key: int, **fields: object) -> Message:
    answer = link.ask(lambda message: message["_tag"] in _ANSWERS and message["id"] == key, tag, id=key, **fields)
    if answer["_tag"] == "SaveFailed":
        error = answer["error"]
        raise RegroupError(f"the checkpoint of step {error['step']} was not saved: {error['reason']}", error["_tag"])
    return answer


def check_shared(link: Link, witness: str | None) -> None:
    """`witness` is a path that the supervisor made. A rank that cannot see it reports that, and waits for the end."""
    if witness is None:
        return
    # A network file system may take a moment to show another client's new folder.
    for _ in range(10):
        if os.path.exists(witness):
            return
        time.sleep(0.3)
    link.ask(lambda _: False, "FolderUnseen")


def _sync(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if stat.S_ISREG(os.lstat(path).st_mode):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _whole_number(value: SupportsIndex, what: str, limit: int) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r:.80}") from None
    if not 0 <= whole < limit:
        raise ValueError(f"{what} must be from 0 to {limit - 1}, not {whole}")
    return whole


def latest_checkpoint() -> Checkpoint | None:
    """The newest intact checkpoint. Every rank gets the same the first time that it asks in an attempt."""
    link = _probe.group_link()
    if link is None:
        if os.environ.get("REGROUP_SOCKET"):
            warnings.warn("this process is not a rank, so it finds none of its job's checkpoints", stacklevel=2)
        return _unmanaged
    answer = _ask(link, "FindCheckpoint", next(_ids))
    check_shared(link, answer.get("witness"))
    found = answer["checkpoint"]
    if found is None:
        return None
    metrics = {name: float(it) for name, it in found["metrics"].items()}
    return Checkpoint(Path(found["path"]), found["step"], metrics, found.get("worldSize"))


@contextlib.contextmanager
def checkpoint(
    step: SupportsIndex,
    metrics: Mapping[str, SupportsFloat] | None = None,
    ranks: Iterable[SupportsIndex] | None = None,
) -> Iterator[Path]:
    """
    Gives an empty folder that all writers share, and commits it once each has left the block.

    `ranks` names the writers, if not all ranks write. The others need not call this, and wait for nobody if they do.
    """
    link = _probe.group_link()
    rank, size = (0, 1) if link is None else (link.rank, link.world_size)
    at = _whole_number(step, "the step", 2**53)
    figures = {str(name): number(value, f"the metric {name!r}") for name, value in (metrics or {}).items()}
    writers = None if ranks is None else [_whole_number(writer, "a writer's rank", size) for writer in ranks]
    if writers == []:
        raise ValueError("a checkpoint needs at least one writer")
    if link is None:
        yield from _save_unmanaged(at, figures)
    elif writers is None or rank in writers:
        yield from save(link, step=at, metrics=figures, **({} if writers is None else {"writers": writers}))
    else:
        # A `with` block cannot be skipped, so it gets a folder that is thrown away.
        with tempfile.TemporaryDirectory(prefix="regroup-") as scratch:
            yield Path(scratch)
            if os.listdir(scratch):
                warnings.warn(f"rank {rank} is not among the writers {writers}: its files are not saved", stacklevel=3)


def save(link: Link, **request: object) -> Iterator[Path]:
    key = next(_ids)
    try:
        opened = _ask(link, "BeginSave", key, **request)
        check_shared(link, opened.get("witness"))
        folder = Path(opened["path"])
        yield folder
        while _ask(link, "EndSave", key)["_tag"] == "SyncSave":
            _sync(folder)
    except BaseException as error:
        summary = traceback.format_exception_only(type(error), error)[-1].strip().split("\n")[0]
        link.send("AbandonSave", id=key, reason=summary[:500])
        raise


def _save_unmanaged(step: int, metrics: dict[str, float]) -> Iterator[Path]:
    global _unmanaged
    if os.environ.get("REGROUP_SOCKET") or int(os.environ.get("WORLD_SIZE") or 1) > 1:
        # Each process would keep its own shard apart, and the run would only seem to be saved.
        raise RegroupError("only a rank that regroup started can save its group's checkpoint", "CheckpointWriteError")
    parent = Path(".regroup", "unmanaged-checkpoints").absolute()
    if _unmanaged is None:
        warnings.warn(f"not under regroup: checkpoints go to {parent}, and no later run resumes them", stacklevel=4)
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"step-{step}-", dir=parent))
    yield folder
    _unmanaged = Checkpoint(folder, step, metrics, 1)
