"""Pruning in Hugging Face's Trainer. docs/hosts.md shows how."""

from pdp_lightning._hosts.huggingface import PruningCallback

__all__ = ["PruningCallback"]
