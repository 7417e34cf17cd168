"""One module for each format in which providers take requests."""
