"""A task from admission to its outcome."""
