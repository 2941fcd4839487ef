"""The other import name, and stand-ins for the libraries in examples/."""

import copy
import logging
import pickle

import pytest
import pytorch_lightning as pl
import torch
from lightning_utilities.core import rank_zero
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pdp_lightning import PDPCallback
from tests.support.training import Net, assert_same, fit, load, loader, mlp, sgd, timed, zeros


class Other(pl.LightningModule):
    def __init__(self, **hyperparameters):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = mlp()

    forward, loss, training_step = Net.forward, Net.loss, Net.training_step

    def validation_step(self, batch, batch_idx):
        self.log("rising", float(self.current_epoch))

    def configure_optimizers(self):
        return sgd(self.parameters())


def fit_other(*callbacks, model=None, ckpt_path=None, **options):
    quiet = {"accelerator": "cpu", "devices": 1, "max_epochs": 5, "logger": False}
    trainer = pl.Trainer(callbacks=list(callbacks), enable_progress_bar=False, **quiet | options)
    trainer.fit(model := model or Other(), loader(), loader(2), ckpt_path=ckpt_path)
    return model


def test_lightnings_messages_stay_with_the_package_that_was_imported_first():
    """conftest.py imports `lightning`, and lowers only that one's log level."""
    assert rank_zero.log.name.startswith("lightning.")
    assert not rank_zero.log.isEnabledFor(logging.INFO)


def test_both_trainers_give_the_same_model(method):
    assert_same(fit_other(method(0.8)), fit(method(0.8)))


def test_its_checkpoints_and_early_stopping_wait_and_it_resumes():
    best = ModelCheckpoint("best", monitor="rising")
    every = ModelCheckpoint(".", "{step}", save_top_k=-1)
    model = fit_other(best, every, EarlyStopping("rising", patience=1), timed(PDPCallback, 0.8))
    assert zeros(model) == zeros(load(best.best_model_path)["state_dict"]) == 720
    assert_same(fit_other(timed(PDPCallback, 0.8), ckpt_path="step=16.ckpt"), model)


@pytest.mark.filterwarnings("error:Your code put")
def test_its_weight_averaging():
    swa = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
    assert zeros(fit_other(swa, PDPCallback(0.8))) == 720


def test_its_loggers():
    table, board = CSVLogger("."), TensorBoardLogger("board")
    fit_other(PDPCallback(0.8), logger=[table, board])
    with open(table.experiment.metrics_file_path) as file:
        assert "pruning/sparsity" in file.readline()
    assert "pruning_views/flips" in EventAccumulator(board.log_dir).Reload().Tags()["images"]


def test_its_unsupported_strategies_are_refused():
    trainer = pl.Trainer(callbacks=(callback := PDPCallback(0.8)))
    trainer._accelerator_connector.strategy = object.__new__(pl.strategies.DeepSpeedStrategy)
    with pytest.raises(ValueError, match="not support DeepSpeedStrategy"):
        callback.setup(trainer, Other(), "fit")


def test_a_callback_that_is_kept_in_the_model_and_copied_with_it():
    """As the forecasting libraries keep their Trainer's arguments."""
    model = copy.deepcopy(Other(callbacks=[PDPCallback(0.8)]))
    fit_other(*model.hparams.callbacks, model=model)
    reloaded = pickle.loads(pickle.dumps(model))
    assert zeros(reloaded) == 720
    assert reloaded.hparams.callbacks[0].total_flips >= 720
