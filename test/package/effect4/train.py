import os

import regroup

print("training")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("bad batch")
regroup.result({"loss": 0.25})
