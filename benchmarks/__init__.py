"""`make bench`. Each module in `suites` has a `measure()` that yields figures."""
