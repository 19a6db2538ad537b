"""Before any rank has run there are no lessons, so the first start goes by the imports at the head of the script."""

from __future__ import annotations

import ast

from . import learner


def leading_imports(script: str) -> list[str]:
    """The installed modules that the script imports before any code of the user's can have set a variable."""
    try:
        with open(script, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return []
    found: list[str] = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and statement.level == 0:
            names = [statement.module]
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        else:
            break
        for name in names:
            top = name.partition(".")[0]
            if top == "regroup":
                continue
            spec = learner.resolve(top, None)
            if spec is None or not learner.is_installed(learner.place_of(spec)):
                return found
            found.append(name)
    return found
