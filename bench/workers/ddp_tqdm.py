"""ddp.py after tqdm, which walks the environment as it is imported."""

import importlib

for module in ("tqdm", "ddp"):
    importlib.import_module(module)
