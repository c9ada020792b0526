"""From sensitive text to a differentially private language model, a verdict and a report."""

import os

# PyTorch reads this at its first allocation. Huge pages spare large tensors most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
