"""Internal: everything that the pruning methods share. docs/design.md is the map."""
