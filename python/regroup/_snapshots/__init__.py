"""Snapshots of a training loop's state, in memory that the supervisor holds. docs/snapshots.md describes them."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

from .. import _probe
from .session import Session
from .state import State
from .stored import Stored


def steps(count: SupportsIndex, state: Mapping[str, object]) -> Iterator[int]:
    """
    Restores `state`, and yields the steps from 0 to `count` - 1 that remain. Every rank calls it, once.

    The values are anything with `state_dict` and `load_state_dict`, or random generators. If the job is asked to stop,
    it saves the state and raises `SystemExit`.
    """
    if not isinstance(count, SupportsIndex):
        raise TypeError(f"the count of steps must be an int, not a {type(count).__name__}")
    total = operator.index(count)
    live = State(state)
    link = _probe.group_link()
    if link is None:
        return iter(range(total))
    session = Session(link)
    stored = session.find()
    if stored is not None:
        with session.restoring():
            live.restore(stored)
    start = 0 if stored is None else stored.step
    if stored is not None and start > total:
        session.warn(f"the loop has {total} steps, but its state is now that of step {start}, from the snapshot")
    session.begin(start, live)
    return _run(session, start, total)


def _run(session: Session, start: int, total: int) -> Iterator[int]:
    try:
        for step in range(start, total):
            session.report(step)
            session.before_step(step)
            yield step
        if start <= total:
            session.report(total)
            session.save_last(total)
    finally:
        session.leave()


def load(path: str | os.PathLike[str], names: Iterable[str] | None = None, rank: int = 0) -> dict[str, Any]:
    """
    Reads a snapshot from disk, with no launcher: each name's `state_dict`, on the CPU and with its shards put together.

    `path` is a checkpoint, or a run folder or checkpoint folder, whose newest snapshot is then read. What differs among
    the ranks comes from `rank`. It unpickles, so give it only files that you trust.
    """
    with Stored.open(path) as stored:
        if not 0 <= rank < stored.world_size:
            raise ValueError(f"the rank must be from 0 to {stored.world_size - 1}, not {rank}")
        held = stored.names(rank)
        wanted = held if names is None else [names] if isinstance(names, str) else list(names)
        for name in wanted:
            if name not in held:
                raise KeyError(f"the snapshot has no {name!r}: it has {', '.join(map(repr, held))}")
        return {name: stored.read(name, rank) for name in wanted}
