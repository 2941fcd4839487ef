"""`pdp compare`, its recipes and its tasks."""
