"""What happened in each task: its state, its events and its approvals."""
