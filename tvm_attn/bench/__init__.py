"""The benchmark: each case is checked, then timed beside the peers that are installed."""
