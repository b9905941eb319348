"""Who a caller is, what they may use, and how much. Knows nothing of transports."""
