"""Each module has an `app` with its commands."""
