"""
Reports a framework's steps and loss, as the script might with `regroup.report`.

No callback is added, since the frameworks save their callbacks in checkpoints and show them to the script.
"""

from __future__ import annotations

from .. import _probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_script_reports = False


def leave_to_script() -> None:
    """Stops these reports, because the script makes its own."""
    global _script_reports
    _script_reports = True


def after(module: Any, owner_name: str, name: str, action: Callable[..., None]) -> None:
    """
    Calls `action` with a method's result and arguments after each call, until `action` first raises.

    An error means another version of the framework, and must not reach the script.
    """
    # Imported late, when the framework has already paid for it.
    import functools

    owner = getattr(module, owner_name, None)
    method = getattr(owner, name, None)
    if method is None or getattr(method, "followed_by_regroup", False):
        return
    works = True

    @functools.wraps(method)
    def followed(*args: Any, **options: Any) -> Any:
        nonlocal works
        result = method(*args, **options)
        if works and not _script_reports:
            try:
                action(result, *args, **options)
            except Exception:
                works = False
        return result

    vars(followed)["followed_by_regroup"] = True
    setattr(owner, name, followed)


def report(step: int, metrics: dict[str, float]) -> None:
    link = _probe.link()
    if link is not None:
        link.ready()
        link.report(metrics, step=int(step))
