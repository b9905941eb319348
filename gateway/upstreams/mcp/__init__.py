"""Upstreams that speak MCP: connecting, listing and sending requests, over any transport."""
