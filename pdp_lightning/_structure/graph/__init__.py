"""Finds which channels of a model go together. Nothing here decides what is pruned."""
