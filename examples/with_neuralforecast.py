"""Prunes an N-HiTS forecaster from neuralforecast."""

from common import QUIET, check, waves
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS

from pdp_lightning import PDPCallback

model = NHITS(6, 24, mlp_units=[[32, 32]] * 3, max_steps=40, callbacks=[PDPCallback(0.8)], **QUIET)
forecaster = NeuralForecast([model], freq="h")
forecaster.fit(waves()[["unique_id", "ds", "y"]])
forecaster.save("neuralforecast", overwrite=True)

reloaded = NeuralForecast.load("neuralforecast")
reloaded.predict()
# NeuralForecast trains a copy of the model, and so of the callback.
[pruning] = forecaster.models[0].trainer_kwargs["callbacks"]
check("neuralforecast", reloaded.models[0], pruning)
