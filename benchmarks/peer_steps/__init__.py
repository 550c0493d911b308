"""One module for each peer. Each imports its peer late, since it may not be installed."""
