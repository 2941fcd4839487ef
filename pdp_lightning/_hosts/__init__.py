"""Lightning's hooks, translated into a `Pruner`'s calls. No folder before this imports it."""
