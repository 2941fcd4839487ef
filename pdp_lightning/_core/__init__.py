"""`Pruner`: the engine with its flip record, stored state and messages, in three calls."""
