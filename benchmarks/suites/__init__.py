"""Each module has a `measure()` that yields figures."""
