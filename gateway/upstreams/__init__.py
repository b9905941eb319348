"""Reaches the upstream servers. It knows nothing of endpoints or policy.

The **pool** holds the **instances** of each upstream. An instance keeps one listing fresh, and hands
calls to its **backend**, which speaks the server's protocol.
"""
