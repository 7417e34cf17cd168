"""Agents that the broker did not start: the gate for their tool calls, in the meter and behind their hooks."""
