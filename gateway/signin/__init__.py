"""Signing in to the gateway: its OAuth authorization server, and the pages that people use.

``routes`` maps paths to the other modules. ``authorization`` serves the clients that ``clients``
recognises. ``browser`` knows who is at the keyboard, and asks ``provider`` if there is one. ``account``
is the page on which people manage their own upstreams and clients. The records that all of them share
are in ``access/sign_ins.py``. This package imports the SDK, which is slow, so import it late.
"""
