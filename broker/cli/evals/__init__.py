"""`broker eval`: a suite of cases, run through the API across executors and models."""
