"""Workspaces, and processes confined to them."""
