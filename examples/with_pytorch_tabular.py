"""Prunes an FT-Transformer from pytorch-tabular, which ends by loading its best checkpoint."""

import numpy as np
import pandas as pd
from common import check
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import FTTransformerConfig

from pdp_lightning import PDPCallback

table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)), columns=list("abcd"))
table["label"] = (table.a > table.b).astype(int)

pruning = PDPCallback(0.8)
model = TabularModel(
    data_config=DataConfig(target=["label"], continuous_cols=list("abcd")),
    model_config=FTTransformerConfig(task="classification", num_attn_blocks=1, num_heads=2),
    optimizer_config=OptimizerConfig(),
    trainer_config=TrainerConfig(max_epochs=8, accelerator="cpu", progress_bar="none"),
    verbose=False,
)
model.fit(table, callbacks=[pruning])
model.save_model("tabular")

reloaded = TabularModel.load_model("tabular")
reloaded.predict(table)
check("pytorch-tabular", reloaded.model, pruning)
