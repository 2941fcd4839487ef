"""What to run: recipes, their trials and search spaces, and the tasks and methods they name."""
