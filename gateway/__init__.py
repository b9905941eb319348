"""Toolway, an async MCP gateway.

The vocabulary, used the same way everywhere:

- An **upstream** is a server named in the config. Filling in its route and caller values gives an
  **instance**, which has one **listing** (what it offers) and one **backend** (how it is reached).
- An **endpoint** is a URL in front of some upstreams. Its **catalog** merges their listings.
- A **caller** is one request's view of who sent it: an **identity**, an era, and a way back.
- An **era** is *legacy* (a handshake and a session) or *modern* (2026-07-28, stateless).
- A **batch** is the calls of one ``execute_tools``; its answer is the **envelope**, one **entry** a call.
- A **mirror** is a text block that only repeats ``structuredContent``.
"""

__version__ = "0.1.0"
