"""The `pdp` command. `Task` is how it takes a model of your own."""

from pdp_lightning.experiments.task import Task

__all__ = ["Task"]
