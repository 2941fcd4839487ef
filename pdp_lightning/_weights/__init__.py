"""Finding the prunable weights, and keeping a flat copy of them on any device or rank."""
