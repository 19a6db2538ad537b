"""What an import can do that forks cannot share."""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from .._imports import on_load
from . import procfs
from .hooks import Hooks
from .reads import importing, name_of

#: Forks can share these.
_HARMLESS = ("/dev/urandom", "/dev/random")


def _root_logger() -> tuple[int, list[object]] | None:
    """Its level and handlers, unless they are as Python left them."""
    logging = sys.modules.get("logging")
    if logging is None or (logging.root.level == logging.WARNING and not logging.root.handlers):
        return None
    return logging.root.level, list(logging.root.handlers)


class Hazards:
    def __init__(self, hooks: Hooks, folder: str) -> None:
        """`folder` goes with the job. It takes the temporary files of imports, which may never be a rank's."""
        self._folder = folder
        self._hooks = hooks
        self._temporary: list[str] = []
        self._device_counts: dict[tuple[object, str | None], int] = {}
        on_load("tempfile", self._watch_temporary)
        on_load("torch.cuda", self._count_devices_apart)
        self.begin()

    def begin(self) -> None:
        """Call it before an import."""
        self._descriptors, self._threads, self._logging = procfs.descriptors(), _thread._count(), _root_logger()
        self._temporary.clear()

    def found(self, mapped: set[str]) -> str | None:
        """What the import has done, given the files that it has mapped."""
        for descriptor, target in procfs.descriptors().items():
            if self._descriptors.get(descriptor) != target and target not in _HARMLESS:
                return f"it opens {target} when imported"
        threading = sys.modules.get("threading")
        if _thread._count() > self._threads or (threading and threading.active_count() > 1):
            return "it starts a thread when imported"
        if any("/shm/sem." in path for path in mapped):
            return "it makes a multiprocessing lock when imported"
        # Only the first `basicConfig` counts, and that may be the script's.
        return None if _root_logger() == self._logging else "it sets up the root logger when imported"

    def has_temporary(self) -> bool:
        """Whether the import has left a temporary file or folder, which the first rank to end would remove for all."""
        return any(map(os.path.exists, self._temporary))

    def clean_up(self) -> None:
        """Removes the files of an import that is to be undone."""
        for path in filter(os.path.exists, self._temporary):
            with suppress(OSError):
                sys.modules["shutil"].rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def _watch_temporary(self, tempfile: ModuleType) -> None:
        def make(
            original: Callable[..., Any],
            suffix: Any = None,
            prefix: Any = None,
            dir: Any = None,
            *rest: Any,
            **more: Any,
        ) -> Any:
            is_ours = dir is None and not isinstance(suffix or prefix, bytes)
            made = original(suffix, prefix, self._folder if is_ours else dir, *rest, **more)
            # Older releases of torch make a folder for a generated module, and have no use for it once that is loaded.
            if not next(map(name_of, importing()), "").startswith("torch."):
                self._temporary.append(made[1] if isinstance(made, tuple) else made)
            return made

        for name in ("mkdtemp", "mkstemp"):
            self._hooks.around(tempfile, name, make)

    def _count_devices_apart(self, cuda: ModuleType) -> None:
        """`is_available` and `device_count` open the driver, and torch's own compiler asks as it is imported."""
        self._hooks.around(sys.modules.get("torch._C"), "_cuda_getDeviceCount", self._count_in_fork)
        self._hooks.around(cuda, "_raw_device_count_nvml", self._count_in_fork)

    def _count_in_fork(self, count: Callable[[], int]) -> int:
        question = (count, os.environ.get("CUDA_VISIBLE_DEVICES"))
        if question not in self._device_counts:
            # An exit status holds the count, which is -1 where NVML fails.
            failed = 255
            pid = procfs.fork()
            if pid == 0:
                try:
                    os._exit(min(count() + 1, failed))
                finally:
                    os._exit(failed)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._device_counts[question] = status - 1 if 0 <= status < failed else count()
        return self._device_counts[question]
