"""Set-ups that would end in a wrongly pruned model are refused before the first step."""

from __future__ import annotations

import sys

import lightning.pytorch as pl
from lightning.pytorch import strategies
from lightning.pytorch.utilities import rank_zero_warn

_FSDP2 = "ModelParallelStrategy with fully_shard (FSDP2)"
_REFUSED_STRATEGIES = (
    strategies.DeepSpeedStrategy,
    strategies.SingleDeviceXLAStrategy,
    strategies.XLAStrategy,
)
_SUPPORTED_STRATEGIES = (
    strategies.SingleDeviceStrategy,
    strategies.DDPStrategy,
    strategies.ModelParallelStrategy,
)
_ONE_LIGHTNING = (
    "pdp_lightning is built on `lightning`, and the two cannot be mixed. Replace "
    "`import pytorch_lightning as pl` with `import lightning.pytorch as pl`."
)


def warn_of_other_lightning() -> None:
    """Its 2.5 Trainer fails with "Expected a parent", before any hook could explain."""
    if getattr(sys.modules.get("pytorch_lightning"), "__version__", "").startswith("2.5."):
        rank_zero_warn(f"This program imports `pytorch_lightning`, but {_ONE_LIGHTNING}")


def check_trainer(trainer: object) -> None:
    if not isinstance(trainer, pl.Trainer):
        package = type(trainer).__module__.partition(".")[0]
        raise TypeError(f"This Trainer comes from `{package}`, but {_ONE_LIGHTNING}")
    strategy = trainer.strategy
    if isinstance(strategy, _REFUSED_STRATEGIES) or not isinstance(strategy, _SUPPORTED_STRATEGIES):
        raise ValueError(
            f"Pruning does not support {type(strategy).__name__}, which keeps weights where a "
            f'callback cannot mask them. Use one CPU or GPU, strategy="ddp", or {_FSDP2}.'
        )
    if isinstance(strategy, strategies.ModelParallelStrategy):
        ways = strategy.device_mesh["tensor_parallel"].size()
        if ways > 1:
            raise ValueError(
                f"Pruning does not support tensor parallelism (tensor_parallel_size={ways}). Use "
                f"{_FSDP2}, tensor_parallel_size=1 and data_parallel_size={trainer.world_size}."
            )
