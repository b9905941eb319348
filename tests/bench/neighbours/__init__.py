"""The benchmark of what one heavy caller costs the others. `__main__.py` says how to run it."""
