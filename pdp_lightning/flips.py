"""A run's flip record, and the charts and advice that are made from it."""

from typing import TYPE_CHECKING

from pdp_lightning._flips import run_charts
from pdp_lightning._flips.advice import KINDS, advise
from pdp_lightning._flips.charts import (
    SPARE_COLOURS,
    Chart,
    Series,
    colour_of,
    distinct,
    method_key,
)
from pdp_lightning._flips.grid import flip_grid
from pdp_lightning._flips.record import FILES as RECORD_FILES
from pdp_lightning._flips.record import Record
from pdp_lightning._flips.run_charts import VIEWS
from pdp_lightning._flips.wandb_media import PREFIX, as_text
from pdp_lightning._lazy import lazy_exports

if TYPE_CHECKING:
    from pdp_lightning._flips.pictures import as_pdf
else:
    __getattr__ = lazy_exports("pdp_lightning", {"_flips.pictures": "as_pdf"})

__all__ = [
    "KINDS",
    "PREFIX",
    "RECORD_FILES",
    "SPARE_COLOURS",
    "VIEWS",
    "Chart",
    "Record",
    "Series",
    "advise",
    "as_pdf",
    "as_text",
    "colour_of",
    "distinct",
    "flip_grid",
    "method_key",
    "run_charts",
]
