"""CLI agents, run in the sandbox at pinned versions."""
