"""
Warm starts: ranks that are forked from a template, a process that has already imported their packages.

The template of a script is started with the script's own command line, and held inside `sitecustomize`. A forked rank
returns from there, so the interpreter runs the script just as it would have done in a cold start.
"""

from __future__ import annotations

import os


def start() -> None:
    """Called before the script. In a template it returns only in the ranks forked from it."""
    has_packages = False
    if "REGROUP_TEMPLATE" in os.environ:
        from .script import hold

        has_packages = hold(os.environ.pop("REGROUP_TEMPLATE"))
    lessons = os.environ.pop("REGROUP_LESSONS", None)
    if lessons is not None:
        from .learner import learn

        learn(lessons, has_packages)
