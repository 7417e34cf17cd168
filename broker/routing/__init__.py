"""Which executors may take a task, and in what order."""
