"""A task's files: how they are laid out, compared, turned into a patch and kept."""
