"""The same pruning in each host."""
