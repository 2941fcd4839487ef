"""Set-ups that would end in a wrongly pruned model are refused before the first step."""

from __future__ import annotations

import lightning.pytorch as pl
from lightning.pytorch import strategies

from pdp_lightning._hosts.lightning.packages import is_a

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


def check_trainer(trainer: pl.Trainer) -> None:
    strategy = trainer.strategy
    refused = any(is_a(strategy, kind) for kind in _REFUSED_STRATEGIES)
    if refused or not any(is_a(strategy, kind) for kind in _SUPPORTED_STRATEGIES):
        raise ValueError(
            f"Pruning does not support {type(strategy).__name__}, which keeps weights where a "
            f'callback cannot mask them. Use one CPU or GPU, strategy="ddp", or {_FSDP2}.'
        )
    if is_a(strategy, strategies.ModelParallelStrategy):
        ways = strategy.device_mesh["tensor_parallel"].size()
        if ways > 1:
            raise ValueError(
                f"Pruning does not support tensor parallelism (tensor_parallel_size={ways}). Use "
                f"{_FSDP2}, tensor_parallel_size=1 and data_parallel_size={trainer.world_size}."
            )
