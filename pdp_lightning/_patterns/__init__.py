"""Scores in, a `Cut` out: single weights, N of M, tiles or channels."""
