"""Harness Broker: one endpoint for agent work, with one meter, one gate and one ledger."""
