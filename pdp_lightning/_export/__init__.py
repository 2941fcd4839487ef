"""Smaller files and faster models, made from pruned ones."""
