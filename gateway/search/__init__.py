"""Rankers: from a query to tools, best first. Knows nothing of the network or of callers."""
