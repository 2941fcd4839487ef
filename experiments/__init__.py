"""The `pdp` command: comparisons and benchmarks."""
