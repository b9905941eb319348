"""What upstreams offer, as immutable snapshots under their published names. Knows nothing of the network."""
