"""The settings files of MCP clients: reading their server lists, and pointing them at the gateway.

An **entry** is one server in a client's list. Importing reads the entries (``lists``), turns each into an
upstream (``entries``, ``values``), decides which to add (``importing``) and edits the YAML (``editing``).
"""
