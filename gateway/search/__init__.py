"""Finds tools for a query, best first. It knows nothing of the network or of callers.

A ranker prepares each upstream's tools as a **segment**, and combines segments into an **index**.
A **mask** says which of an index's tools a search may see. `cache.py` keeps the indexes, and is where
a search starts. `model.py` runs the sentence model that the `hybrid` ranker consults.
"""

import os

from gateway.search.keyword import has_terms
from gateway.search.names import nearest_names

__all__ = ["has_terms", "nearest_names"]

# numpy reads this when it is first imported. Our products are too small to share out among threads, and
# OpenBLAS's threads spin after each one.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
