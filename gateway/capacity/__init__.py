"""Keeps one caller from using up the gateway: fair shares, the memory budget, and workers for long work."""
