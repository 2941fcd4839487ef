"""Prunes a Temporal Fusion Transformer from pytorch-forecasting."""

import lightning as L
from common import QUIET, check, waves
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

from pdp_lightning import PDPCallback

data = TimeSeriesDataSet(
    waves(),
    time_idx="step",
    target="y",
    group_ids=["unique_id"],
    max_encoder_length=24,
    max_prediction_length=6,
    time_varying_known_reals=["step"],
    time_varying_unknown_reals=["y"],
)
pruning = PDPCallback(0.8)
trainer = L.Trainer(max_epochs=5, callbacks=[pruning], **QUIET)
batches = data.to_dataloader(batch_size=32)
trainer.fit(TemporalFusionTransformer.from_dataset(data), batches, batches)
trainer.save_checkpoint("forecasting.ckpt")

reloaded = TemporalFusionTransformer.load_from_checkpoint("forecasting.ckpt", weights_only=False)
check("pytorch-forecasting", reloaded, pruning)
