"""Logs, metrics and traces. No secret and no argument of a call is ever put in one."""
