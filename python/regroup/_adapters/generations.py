"""
Lets a script call `init_process_group` more than once.

Each call uses the same keys, so in a store that has served one already, a rank would read the last group's addresses.
The store counts each rank's calls, also those of earlier processes, and each generation of the group after the first
gets a prefix. The first has none, so that processes which run without Regroup can be in it.
"""

from __future__ import annotations

import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import ModuleType
    from typing import Any

#: Messages of a lost connection. Not every version of torch has an exception class for it.
_LOST = ("Connection reset", "Connection was likely closed", "Broken pipe")
#: A store that is closing may accept and drop more connections before it releases its port.
_REDIALS = 50


def _store_for_generation(store: Any, rank: int, world_size: int) -> Any:
    """Counts this rank's call, and gives the store under its generation's prefix. Each world size has its own count."""
    size = str(world_size)
    generation = store.add(f"regroup/{size}/calls/{rank}", 1)
    if generation == 1 and store.compare_set("regroup/first_size", "", size) == size.encode():
        return store
    store = sys.modules["torch.distributed"].PrefixStore(f"regroup/{size}/{generation}", store)
    # Wait for rank 0: if it hosts the store, it may yet close this one with the previous group, and open another.
    if generation > 1 and rank == 0:
        store.set("begun", "")
    elif generation > 1:
        store.wait(["begun"])
    return store


def _is_tcp(store: object) -> bool:
    return isinstance(store, getattr(sys.modules["torch.distributed"], "TCPStore", ()))


def separate(c10d: ModuleType) -> None:
    """Gives each generation its prefix in the stores that `init_process_group` opens by itself."""
    names = vars(c10d)
    original = names.get("rendezvous")
    if original is None:
        return

    def rendezvous_in_generation(*args: Any, **options: Any) -> Iterator[tuple[Any, int, int]]:
        for redials_left in reversed(range(_REDIALS + 1)):
            try:
                store, rank, world_size = next(original(*args, **options))
                store = _store_for_generation(store, rank, world_size) if _is_tcp(store) else store
                break
            except RuntimeError as error:
                if not redials_left or not any(sign in str(error) for sign in _LOST):
                    raise
                time.sleep(0.02)
        yield store, rank, world_size

    def rendezvous(*args: Any, **options: Any) -> Any:
        # Only torch's own call is changed: libraries import this name for groups that they keep apart themselves.
        return (rendezvous_in_generation if sys._getframe(1).f_globals is names else original)(*args, **options)

    names["rendezvous"] = rendezvous


def separate_when_given(port: int) -> None:
    """Does what `separate` does, for a script that opens the launcher's store and passes it to `init_process_group`."""
    names = vars(sys.modules.get("torch.distributed.distributed_c10d", sys))
    create = names.get("_new_process_group_helper")
    if create is None or create.__module__ == __name__:
        return

    def new_group(*args: Any, **options: Any) -> Any:
        is_init = sys._getframe(1).f_code.co_name == "init_process_group"
        if is_init and len(args) > 4 and _is_tcp(args[4]) and args[4].port == port:
            args = (*args[:4], _store_for_generation(args[4], args[1], args[0]), *args[5:])
        return create(*args, **options)

    names["_new_process_group_helper"] = new_group
