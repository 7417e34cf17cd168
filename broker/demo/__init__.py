"""The made-up company that `broker demo` runs."""
