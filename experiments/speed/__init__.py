"""What a compute budget buys, beside what a user would do instead: `make speed`."""
