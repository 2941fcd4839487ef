"""The error that the `pdp` command prints without a traceback."""


class SetupError(ValueError):
    """A fault in the recipe, task or data. Every run would meet it, so the comparison stops."""
