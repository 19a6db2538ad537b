"""ddp.py after tqdm, which walks the environment as it is imported."""

import tqdm  # noqa: F401

# isort: split
import ddp  # noqa: F401
