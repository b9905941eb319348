"""Signing in to upstreams, on the SDK's OAuth client. That is slow to import, so import this late.

An ``Account`` is one owner's sign-in to one upstream URL, and ``records`` keeps its tokens in the vault.
A ``Bearer`` adds an account's token to each request. Only ``toolway login`` and the account page ever
involve a person.
"""
