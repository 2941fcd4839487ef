"""Prunes a DeepAR forecaster from GluonTS, whose batches come as a stream."""

from pathlib import Path

from common import QUIET, check, waves
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

from pdp_lightning import PDPCallback

data = PandasDataset(waves().set_index("ds")[["y"]], target="y")
pruning = PDPCallback(0.8)
estimator = DeepAREstimator(
    freq="h",
    prediction_length=6,
    lags_seq=[1, 2, 24],
    num_batches_per_epoch=8,
    # The stream has no length, so limit_train_batches says how long an epoch is.
    trainer_kwargs={"max_epochs": 5, "limit_train_batches": 8, "callbacks": [pruning], **QUIET},
)
(folder := Path("gluonts")).mkdir(exist_ok=True)
estimator.train(data).serialize(folder)

reloaded = Predictor.deserialize(folder)
next(iter(reloaded.predict(data)))
check("GluonTS", reloaded.prediction_net, pruning)
