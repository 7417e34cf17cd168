"""Each API translates a protocol onto the services, and decides nothing."""
