"""N:M, block and channel pruning, and what is exported from them."""
