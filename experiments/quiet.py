"""Silences Lightning's advice while a command prints its own output."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without this, every Trainer prints its hardware and tips between the results."""
    from lightning.pytorch.utilities.warnings import PossibleUserWarning

    from pdp_lightning._flips.advice import KINDS

    with quiet_logger("lightning.pytorch"), warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec")
        # The commands print these themselves, with the run's name.
        warnings.filterwarnings("ignore", "|".join(KINDS))
        yield


@contextmanager
def quiet_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
