"""Each door translates a protocol onto the services, and decides nothing."""
