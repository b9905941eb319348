"""What each method means on an endpoint, and the one path that every call takes. Knows no transport."""
