"""The flip record, and what is drawn from it."""
