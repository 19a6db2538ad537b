"""Rank 0 fails at once in each attempt. At every hundredth it first lets the supervisor be measured."""

import os
import sys
import time

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if os.environ["RANK"] != "0":
    time.sleep(3600)
if restarts % 100 == 0:
    print(f"restart {restarts};")
    time.sleep(0.5 if restarts < int(sys.argv[1]) else 3600)
raise ValueError("bad batch")
