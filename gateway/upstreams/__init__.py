"""Reaching the upstreams. Knows nothing of endpoints or policy.

From the bottom up: a **transport** moves messages, and a **link** pairs requests with replies on one.
A **slot** keeps one link open for whoever shares it. A **source** has a listing and its slots, and the
**pool** has each upstream's sources.
"""
