"""Lightning's hooks, translated into a `Run`'s calls. No folder before this imports it."""

import sys
from importlib import import_module

from lightning_utilities.core import rank_zero


def _import_both_packages() -> None:
    """The one imported last would take over the other's messages, past the user's log level."""
    names = "log", "rank_zero_deprecation_category"
    in_use = "lightning" in sys.modules or "pytorch_lightning" in sys.modules
    chosen = {name: value for name, value in vars(rank_zero).items() if in_use and name in names}
    for package in ("pytorch_lightning", "lightning.pytorch"):
        import_module(package)
    vars(rank_zero).update(chosen)


_import_both_packages()
