from __future__ import annotations


class RegroupError(RuntimeError):
    """A call of the API failed. `tag` is the name of the matching error of the supervisor."""

    def __init__(self, message: str, tag: str = "CollectiveAbortedError") -> None:
        super().__init__(message)
        self.tag = tag
