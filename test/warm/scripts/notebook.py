"""Drives a real Jupyter kernel, as a notebook's page would, and prints what each cell showed."""

import json
import os
import re

from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc", ip=os.path.abspath("kernel"))
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(120)


def cell(code, interrupt_at=None):
    shown = {"text": "", "error": None}

    def hear(message):
        nonlocal interrupt_at
        content = message["content"]
        shown["text"] += content.get("text", "") + content.get("data", {}).get("text/plain", "")
        if message["msg_type"] == "error":
            shown["error"] = f"{content['ename']}: {content['evalue']}"
        if interrupt_at and re.search(interrupt_at, shown["text"], re.S):
            interrupt_at = None
            manager.interrupt_kernel()

    client.execute_interactive(code, output_hook=hear, timeout=120, stop_on_error=False)
    print(f"@{json.dumps(shown)}", flush=True)


try:
    cell("""
import os, time, regroup
base = 40
def work(mode):
    rank = int(os.environ["RANK"])
    print(f"rank {rank} is {os.getpid()}\\n", end="")
    if mode == "fail" and rank == 1:
        raise ValueError("bad batch")
    time.sleep(0 if mode == "return" else 1000)
    return base + rank
regroup.launch(work, ("return",), 2)
""")
    cell("regroup.launch(work, ('fail',), 2)")
    cell("regroup.launch(work, ('wait',), 2)", interrupt_at=r"rank \d is.*rank \d is")
    cell("base = 50; regroup.launch(work, ('return',), 2)")
finally:
    manager.shutdown_kernel(now=True)
