"""
Warm starts: ranks that are forked from a template, a process that has already imported their packages.

The template of a script is started with the script's own command line, and stays inside `sitecustomize`. A forked rank
returns from there, so the interpreter runs the script just as it would have done in a cold start.

Each rank notes its imports (recorder.py) in a file of the job's (import_log.py), and the template repeats them
(script.py, imports.py). template.py makes the forks, and check.py makes sure in each that the imports still hold.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def start(start_rank: Callable[[], None]) -> None:
    """Called before the script. In a template it returns only in the ranks forked from it."""
    check = None
    if "REGROUP_TEMPLATE" in os.environ:
        from .script import serve_template

        check = serve_template(os.environ.pop("REGROUP_TEMPLATE"))
    start_rank()
    # What Regroup itself has imported so far is not the script's doing.
    if "REGROUP_IMPORT_LOG" in os.environ:
        from .recorder import start_recording

        recorder = start_recording(os.environ.pop("REGROUP_IMPORT_LOG"), int(os.environ.pop("REGROUP_SLOT", 0)))
        if check is not None:
            check.start(recorder)
