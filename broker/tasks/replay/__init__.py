"""A task's steps as its journal has them, and running them again."""
