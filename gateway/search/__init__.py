"""Finds tools for a query, best first. It knows nothing of the network or of callers.

A ranker prepares each upstream's tools as a **segment**, and combines segments into an **index**.
A **mask** says which of an index's tools a search may see. `cache.py` keeps all three.
"""

from gateway.search.keyword import has_terms
from gateway.search.names import nearest_names

__all__ = ["has_terms", "nearest_names"]
