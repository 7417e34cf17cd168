"""Processes that are confined to a workspace."""
