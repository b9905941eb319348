"""The fronts, HTTP and stdio: framing, eras, streams and health. Knows nothing of upstreams."""
