"""Reports the exception in whose `except` or `finally` block a rank communicates, hangs or exits."""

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
#: torch.distributed builds one of these options objects just before each collective, so they serve as hooks.
_OPTIONS = "Allreduce AllreduceCoalesced Allgather AllToAll Barrier Broadcast Gather Reduce ReduceScatter Scatter"
#: The operators behind DTensor's collectives, which build no options object.
_OPERATORS = "all_reduce all_gather_into_tensor reduce_scatter_tensor all_to_all_single broadcast"

_exit_listeners: list[Callable[[SystemExit], None]] = []


class _HookedExit:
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
            for listener in _exit_listeners:
                listener(leaving)
        return code.__get__(leaving)

    attributes["code"] = property(read, code.__set__, code.__delete__, code.__doc__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def _with_hook(original: Callable[..., object], before: Callable[[], object]) -> Callable[..., object]:
    def method(*args: object, **options: object) -> object:
        before()
        return original(*args, **options)

    return method


def _key(error: BaseException) -> tuple[int, type]:
    """Identifies an exception without keeping it, which would keep the tensors that a handler may want to free."""
    return id(error), type(error)


class Handling:
    """Hooks exits, which leave no trace of the exception, and collectives, since a wrong one can abort the process."""

    def __init__(self, link: Link, main: int, count_collectives: Callable[[], int]) -> None:
        self._link = link
        self._main = self._handling_thread = main
        self._count_collectives = count_collectives
        self._lock = _thread.RLock()
        self._current: tuple[int, type] | None = None
        self._count_before = 0
        self._reported = self._is_training = self._exiting = False
        vars(os)["_exit"] = _HookedExit(lambda: self._on_call(sys.exc_info()[1], exiting=True))
        hook_system_exit()
        _exit_listeners.append(self._on_system_exit)
        link.before_asking = self._on_collective
        _imports.on_load("torch.distributed.distributed_c10d", self._hook_collectives)
        _imports.on_load("torch.distributed._functional_collectives", self._hook_operators)
        _imports.on_load("torch._dynamo.eval_frame", self._hide_hooks)

    def look(self, report: bool) -> None:
        """On the probe's thread: withdraws a report that no longer holds, and makes a new one only if `report`."""
        with self._lock:
            handled = _uncaught.handled_by_threads()
            if handled is not None and not self._exiting and _uncaught.find() is None:
                thread = self._handling_thread if self._handling_thread in handled else self._main
                self._update(handled.get(thread), thread, report)
            if self._current and not self._is_training and self._count() > self._count_before + _MAX_COLLECTIVES:
                self._is_training, self._exiting = True, False
                self._withdraw()

    def _count(self) -> int:
        return self._count_collectives() + self._link.rounds()

    def _hook_collectives(self, c10d: Any) -> None:
        for name in _OPTIONS.split():
            options = getattr(c10d, f"{name}Options", None)
            if options is not None:
                options.__init__ = _with_hook(options.__init__, self._on_collective)

    def _hook_operators(self, _: object) -> None:
        """Hooks each operator's `_op`, which the compiler does not trace, unlike the functions that call it."""
        for name in _OPERATORS.split():
            operator = getattr(sys.modules["torch"].ops._c10d_functional, name, None)
            if operator is not None and "_op" in vars(operator):
                operator._op = _with_hook(operator._op, self._on_collective)

    def _hide_hooks(self, eval_frame: Any) -> None:
        """Keeps torch from compiling the hooks after a graph break, as it does the script's own functions."""
        if hasattr(eval_frame, "skip_code"):
            for hook in (_with_hook(object, object), Handling._on_collective, Handling._on_call):
                eval_frame.skip_code(hook.__code__)

    def _on_system_exit(self, leaving: SystemExit) -> None:
        _exit_status.note(leaving)
        self._on_call(leaving.__cause__ or leaving, exiting=True)

    def _on_collective(self) -> None:
        if sys.exc_info()[1] is not None or self._current and not self._exiting:
            self._on_call(sys.exc_info()[1], exiting=False)

    def _on_call(self, handled: BaseException | None, exiting: bool) -> None:
        # In a forked child the link is closed, and the lock may never be released.
        if self._link.closed or not self._lock.acquire(timeout=1):
            return
        # Inside a compiled function, torch would try to compile each call from here on.
        dynamo = getattr(sys.modules.get("torch._C"), "_dynamo", None)
        set_compiler = getattr(getattr(dynamo, "eval_frame", None), "set_eval_frame", None)
        compiler = set_compiler(None) if set_compiler else None
        try:
            error, thread = _uncaught.failure_in(handled), _thread.get_ident()
            if error is not None or thread == self._handling_thread:
                self._update(error, thread, report=True)
                self._exiting = self._reported and thread == self._main and (exiting or self._exiting)
                self._link.flush(0.5)
        except Exception:
            # The script's call must go ahead, even if the supervisor then lacks this exception.
            pass
        finally:
            if set_compiler:
                set_compiler(compiler)
            self._lock.release()

    def _update(self, error: BaseException | None, thread: int, report: bool) -> None:
        # An exception raised inside the handler does not replace the one that is already reported.
        if self._reported and any(_key(one) == self._current for one in _uncaught.chain(error)):
            return
        current = None if error is None else _key(error)
        if current != self._current:
            self._withdraw()
            self._current, self._is_training = current, False
            self._handling_thread = self._main if error is None else thread
            self._count_before = 0 if error is None else self._count()
        if error is not None and report and not self._is_training:
            self._reported = True
            self._link.offer("Handling", exception=_uncaught.describe(error))

    def _withdraw(self) -> None:
        if self._reported:
            self._reported = False
            self._link.send("Handling")
