"""In each Python process of a tool under `regroup wrap`, puts Regroup in the place of `torch.distributed.run`."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType, ModuleType
    from typing import Any, NoReturn

_MODULE = "torch.distributed.run"


def start() -> None:
    finders: list[Any] = sys.meta_path
    finders.insert(0, _Finder)


def command() -> list[str]:
    """Regroup's command, up to torchrun's flags."""
    return [os.environ["REGROUP_WRAP_NODE"], os.environ["REGROUP_WRAP_SCRIPT"], "run"]


def variables() -> dict[str, str]:
    """The ranks get this Python, as under torchrun."""
    return {**os.environ, "PYTHON_EXEC": os.environ.get("PYTHON_EXEC") or sys.executable}


def become_supervisor() -> NoReturn:
    """For a process that is torchrun and nothing else. It gives back the memory that torch has taken."""
    line = [*command(), *sys.argv[1:]]
    os.execve(line[0], line, variables())


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from .call import run

        SourceFileLoader(self.name, self.path).exec_module(module)
        vars(module)["run"] = run
        if os.path.basename(sys.argv[0]) == "torchrun":
            vars(module)["main"] = become_supervisor

    def get_code(self, fullname: str) -> CodeType:
        """`runpy` runs this code in place of `exec_module`. Python shows `-m` as the script until it has found it."""
        module, function = (__name__, "become_supervisor") if sys.argv[0] == "-m" else (_MODULE, "main")
        return compile(f"from {module} import {function}; {function}()", self.path, "exec")
