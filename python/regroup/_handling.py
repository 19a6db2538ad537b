"""Tells the supervisor of the exception in whose `except` or `finally` block a rank communicates, hangs or exits."""

from __future__ import annotations

import _thread
import gc
import os
import sys

from . import _exit_status, _imports, _uncaught

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._link import Link

#: A rank that gets through more collectives than this inside one handler is training there, in step with its peers.
_MAX_COLLECTIVES = 2
#: torch.distributed makes one of these in each collective, just before it enters it.
_OPTIONS = "Allreduce AllreduceCoalesced Allgather AllToAll Barrier Broadcast Gather Reduce ReduceScatter Scatter"
#: The operators behind DTensor's collectives, which make none.
_OPERATORS = "all_reduce all_gather_into_tensor reduce_scatter_tensor all_to_all_single broadcast"

_exit_listeners: list[Callable[[SystemExit], None]] = []


class _Exit:
    """Takes the place of `os._exit`. Like a built-in, it does not become a method, and is pickled by its name."""

    def __init__(self, before: Callable[[], None]) -> None:
        self.__wrapped__, self._before = os._exit, before
        self.__name__ = self.__qualname__ = "_exit"
        self.__module__, self.__doc__ = "os", os._exit.__doc__

    def __call__(self, status: int) -> None:
        self._before()
        self.__wrapped__(status)

    def __reduce__(self) -> str:
        return self.__name__


def hook_system_exit() -> None:
    """
    Tells `_exit_listeners` of the `SystemExit` that ends the process, however it was raised. Python has no hook for
    that, but it reads the exception's `code` then, from no frame.
    """
    # A built-in type's attributes can be set only in the dictionary behind its proxy.
    (attributes,) = gc.get_referents(vars(SystemExit))
    code = attributes["code"]
    if isinstance(code, property):
        return

    def read(leaving: SystemExit) -> object:
        if sys._getframe().f_back is None:
            for tell in _exit_listeners:
                tell(leaving)
        return code.__get__(leaving)

    attributes["code"] = property(read, code.__set__, code.__delete__, code.__doc__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def _preceded(original: Callable[..., object], before: Callable[[], object]) -> Callable[..., object]:
    def method(*args: object, **options: object) -> object:
        before()
        return original(*args, **options)

    return method


def _key(error: BaseException) -> tuple[int, type]:
    """To keep the exception itself would keep its frames' tensors, which a handler may be there to free."""
    return id(error), type(error)


class Handling:
    """An exit leaves no trace of the exception, and a wrong collective can abort the process. So both are hooked."""

    def __init__(self, link: Link, main: int, count_collectives: Callable[[], int]) -> None:
        self._link = link
        self._main = self._handler = main
        self._count_collectives = count_collectives
        self._lock = _thread.RLock()
        self._current: tuple[int, type] | None = None
        self._count_before = 0
        self._told = self._routine = self._exiting = False
        vars(os)["_exit"] = _Exit(lambda: self._on_call(sys.exc_info()[1], exiting=True))
        hook_system_exit()
        _exit_listeners.append(self._on_system_exit)
        link.before_asking = self._on_collective
        _imports.on_load("torch.distributed.distributed_c10d", self._hook_collectives)
        _imports.on_load("torch.distributed._functional_collectives", self._hook_operators)
        _imports.on_load("torch._dynamo.eval_frame", self._hide_hooks)

    def look(self, tell: bool) -> None:
        """From the probe's thread. Unless `tell`, it only takes back what no longer holds."""
        with self._lock:
            handled = _uncaught.handled_by_threads()
            if handled is not None and not self._exiting and _uncaught.find() is None:
                thread = self._handler if self._handler in handled else self._main
                self._see(handled.get(thread), thread, tell)
            if self._current and not self._routine and self._count() > self._count_before + _MAX_COLLECTIVES:
                self._routine, self._exiting = True, False
                self._take_back()

    def _count(self) -> int:
        return self._count_collectives() + self._link.rounds()

    def _hook_collectives(self, c10d: Any) -> None:
        for name in _OPTIONS.split():
            options = getattr(c10d, f"{name}Options", None)
            if options is not None:
                options.__init__ = _preceded(options.__init__, self._on_collective)

    def _hook_operators(self, _: object) -> None:
        """The compiler traces the functions that call an operator, but not the operator's own `_op`."""
        for name in _OPERATORS.split():
            operator = getattr(sys.modules["torch"].ops._c10d_functional, name, None)
            if operator is not None and "_op" in vars(operator):
                operator._op = _preceded(operator._op, self._on_collective)

    def _hide_hooks(self, eval_frame: Any) -> None:
        """After a graph break, torch would compile the hooks as it does the script's own functions."""
        if hasattr(eval_frame, "skip_code"):
            for hook in (_preceded(object, object), Handling._on_collective, Handling._on_call):
                eval_frame.skip_code(hook.__code__)

    def _on_system_exit(self, leaving: SystemExit) -> None:
        _exit_status.note(leaving)
        self._on_call(leaving.__cause__ or leaving, exiting=True)

    def _on_collective(self) -> None:
        if sys.exc_info()[1] is not None or self._current and not self._exiting:
            self._on_call(sys.exc_info()[1], exiting=False)

    def _on_call(self, handled: BaseException | None, exiting: bool) -> None:
        # In a fork the link is closed, and the lock may be held for ever.
        if self._link.closed or not self._lock.acquire(timeout=1):
            return
        # Inside a compiled function, torch would try to compile each call from here on.
        dynamo = getattr(sys.modules.get("torch._C"), "_dynamo", None)
        set_compiler = getattr(getattr(dynamo, "eval_frame", None), "set_eval_frame", None)
        compiler = set_compiler(None) if set_compiler else None
        try:
            error, thread = _uncaught.failure_in(handled), _thread.get_ident()
            if error is not None or thread == self._handler:
                self._see(error, thread, tell=True)
                self._exiting = self._told and thread == self._main and (exiting or self._exiting)
                self._link.flush(0.5)
        except Exception:
            # The script's call goes ahead, and the verdict does without.
            pass
        finally:
            if set_compiler:
                set_compiler(compiler)
            self._lock.release()

    def _see(self, error: BaseException | None, thread: int, tell: bool) -> None:
        # An error of the handler itself does not end the handling of the first.
        if self._told and any(_key(one) == self._current for one in _uncaught.chain(error)):
            return
        current = None if error is None else _key(error)
        if current != self._current:
            self._take_back()
            self._current, self._routine = current, False
            self._handler = self._main if error is None else thread
            self._count_before = 0 if error is None else self._count()
        if error is not None and tell and not self._routine:
            self._told = True
            self._link.offer("Handling", exception=_uncaught.describe(error))

    def _take_back(self) -> None:
        if self._told:
            self._told = False
            self._link.send("Handling")
