"""What is kept or pruned as a unit: single weights, N of M, tiles or channels."""
