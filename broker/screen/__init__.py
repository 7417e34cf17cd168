"""A task's screen: an X display in a sandbox of its own, which the agent and a person take turns at."""
