"""Prunes an N-BEATS forecaster from darts."""

from common import QUIET, check, waves
from darts import TimeSeries
from darts.models import NBEATSModel

from pdp_lightning import PDPCallback

series = TimeSeries.from_dataframe(waves(), "ds", "y")
pruning = PDPCallback(0.8)
model = NBEATSModel(
    24,
    6,
    num_stacks=2,
    layer_widths=32,
    n_epochs=6,
    pl_trainer_kwargs={"callbacks": [pruning], **QUIET},
)
model.fit(series)
model.save("darts.pt", clean=True)

reloaded = NBEATSModel.load("darts.pt", pl_trainer_kwargs=QUIET)
reloaded.predict(6, series)
check("darts", reloaded.model, pruning)
