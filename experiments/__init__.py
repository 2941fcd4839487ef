"""The `pdp` command. `Task` is how it takes a model of your own."""

from typing import TYPE_CHECKING

from pdp_lightning._lazy import lazy_exports

if TYPE_CHECKING:
    from pdp_lightning.experiments.tasks.task import Task
else:
    __getattr__ = lazy_exports(__name__, {"tasks.task": "Task"})

__all__ = ["Task"]
