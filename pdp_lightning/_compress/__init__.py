"""Pruning a finished model from unlabelled inputs, with the dense model as the teacher."""
