"""What the imports of a template did: which module imported which, and how each used the environment."""

from __future__ import annotations

import functools
import mmap
import os
import re
from collections.abc import Collection
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .variables import Changes

#: Libraries read these as a process group or a device is opened, which never happens in a template.
_READ_LATER = frozenset(["MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"])
#: A linker may keep a name only as the end of a longer one, such as `GOMP_STACKSIZE` or `TORCH_NCCL_BLOCKING_WAIT`.
#: Other names do not count as an end: `START_TIME` is not read by a library that has `PROFILE_START_TIME`.
_LIBRARY_PREFIXES = ("OMP_", "MKL_", "NCCL_", "CUDA_", "CUDNN_", "GLOO_", "TORCH_")
_WORD_END = re.compile(rb"[A-Z0-9][A-Z_]")
#: A larger library has plain words by chance: OpenSSL has `SEED`, and Arrow has `TIMESTAMP`.
_SMALL_LIBRARY_BYTES = 256 << 10
_RANKS_OWN = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_MAX_EXTENSION_BYTES = 32 << 20


@functools.cache
def _library_names(path: str, variable: str) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if "_" not in variable and len(content) > _SMALL_LIBRARY_BYTES:
                return False
            text, at = os.fsencode(variable) + b"\0", -1
            while (at := content.find(text, at + 1)) >= 0:
                if variable.startswith(_LIBRARY_PREFIXES) or not _WORD_END.fullmatch(content[at - 2 : at]):
                    return True
            return False
    except (OSError, ValueError):
        return True


def extension_reads(path: str) -> str | None:
    """A variable of the rank's that an extension module may read as it is loaded."""
    with suppress(OSError), open(path, "rb") as file:
        content = file.read() if os.path.getsize(path) <= _MAX_EXTENSION_BYTES else b""
        if b"getenv\0" in content:
            return next((name for name in _RANKS_OWN if f"\0{name}\0".encode() in content), None)
    return None


@functools.cache
def _words(path: str) -> frozenset[str]:
    try:
        with open(path, "rb") as file:
            return frozenset(word.decode() for word in re.findall(rb"\w+", file.read()))
    except OSError:
        return frozenset()


class Step:
    """One import that the template began itself, with all that it led to."""

    def __init__(self, number: int, attempt: int, changes: Changes) -> None:
        self.number = number
        #: The newest attempt that had recorded an import by then.
        self.attempt = attempt
        self.changes = changes
        #: The variables that its modules set, even for a while.
        self.touched: set[str] = set()


class Use:
    """How one module used the environment as it was imported."""

    def __init__(self, module: str, step: Step) -> None:
        self.module = module
        self.step = step
        self.reads: set[str] = set()
        self.writes: dict[str, str | None] = {}
        #: Files whose code can read variables unseen: it is native, starts programs, or has walked `os.environ`.
        self.libraries: Collection[str] = ()
        self.sources: set[str] = set()
        #: The prefixes that it has looked for in a walk.
        self.prefixes: set[str] = set()
        #: Libraries of settings put the names of a walk in lower case.
        self.lowers_names = False
        #: The copies of the environment that it has kept, each with what was copied.
        self.copies: list[tuple[dict[str, str], dict[str, str]]] = []

    def names(self, variable: str) -> bool:
        """Whether one of its sources has the name, or a prefix such as `TQDM_`."""
        prefixes = [variable[: end + 1] for end, letter in enumerate(variable) if letter == "_" and end > 0]
        spellings = [variable, *prefixes, *([variable.lower()] if self.lowers_names else [])]
        return any(not _words(path).isdisjoint(spellings) for path in self.sources)

    def may_read(self, variable: str) -> bool:
        if variable in self.reads:
            return True
        return variable not in self.step.touched and (
            variable.startswith(tuple(self.prefixes))
            or self.names(variable)
            or (variable not in _READ_LATER and any(_library_names(path, variable) for path in self.libraries))
        )


class History:
    def __init__(self) -> None:
        #: Every module, and those that it imported.
        self.imports: dict[str, set[str]] = {}
        self.uses: dict[str, Use] = {}

    def use(self, module: str, step: Step) -> Use:
        if module not in self.uses:
            self.uses[module] = Use(module, step)
        return self.uses[module]


class Reach:
    """Which uses the import of each module brings with it. It is worked out ahead, which saves each rank 20 ms."""

    def __init__(self, history: History) -> None:
        self._uses = list(history.uses.values())
        #: For each module, a bit for each use.
        self.modules = masks = dict.fromkeys(history.imports, 0)
        masks.update((use.module, 1 << index) for index, use in enumerate(self._uses))
        grown = True
        while grown:
            grown = False
            for module, imported in reversed(history.imports.items()):
                mask = masks[module]
                for other in imported:
                    mask |= masks.get(other, 0)
                grown |= mask != masks[module]
                masks[module] = mask
        self._untaken = (1 << len(self._uses)) - 1

    def take(self, module: str) -> list[Use]:
        """The uses that this import is the first to bring, the earliest first."""
        mask = self.modules.get(module, 0) & self._untaken
        if not mask:
            return []
        self._untaken ^= mask
        return [self._uses[index] for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]
