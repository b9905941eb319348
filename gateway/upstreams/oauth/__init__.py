"""Signing in to upstreams, on the SDK's OAuth client. That is slow to import, so import this late.

An *account* is one sign-in to one upstream URL; its records are kept in a *vault*. The gateway asks a
*bearer* for the token to send, and only ``toolway login`` ever involves a person.
"""
