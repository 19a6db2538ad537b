"""Before any rank has run there are no lessons, so a first start goes by the text of the script."""

from __future__ import annotations

import ast
import re

from . import learner

_SETS_VARIABLES = re.compile(rb"environ\s*(\[[^\n]*\]\s*\+?=[^=]|\|=|\.\s*(update|setdefault|pop))|putenv|dotenv")
#: These import torch._dynamo when first used, which takes as long as importing torch.
_USES_DYNAMO = re.compile(rb"optim|DistributedDataParallel|torch\.compile")


def _imported(statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.Import):
        names = [alias.name for alias in statement.names]
    else:
        names = ["." * statement.level + (statement.module or "")] if isinstance(statement, ast.ImportFrom) else []
    return [name for name in names if name.partition(".")[0] != "regroup"]


def _is_installed(name: str) -> bool:
    spec = None if name.startswith(".") else learner.resolve(name.partition(".")[0], None)
    return spec is not None and learner.is_installed(learner.place_of(spec))


def likely_imports(script: str) -> list[str]:
    """The installed modules that the script imports before any code of the user's can have set a variable."""
    try:
        with open(script, "rb") as file:
            text = file.read()
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError):
        return []
    if not _SETS_VARIABLES.search(text) and all(_is_installed(n) for node in ast.walk(tree) for n in _imported(node)):
        found = [name for statement in tree.body for name in _imported(statement)]
        uses_torch = any(name.partition(".")[0] == "torch" for name in found)
        return [*found, "torch._dynamo"] if uses_torch and _USES_DYNAMO.search(text) else found
    found = []
    for statement in tree.body[0 if ast.get_docstring(tree) is None else 1 :]:
        if not isinstance(statement, (ast.Import, ast.ImportFrom)):
            break
        for name in _imported(statement):
            if not _is_installed(name):
                return found
            found.append(name)
    return found
