"""Runs that a patience rule or a request ends: `python -m ... FILE [DATA]`. It can be restarted."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pdp_lightning import PDPCallback
from pdp_lightning.experiments.plan.factories import find_task
from pdp_lightning.experiments.tasks.data import Rows
from pdp_lightning.experiments.tasks.modules import Batch
from pdp_lightning.files import write_atomically

SEEDS = (1, 2, 3)  # The defaults were chosen on seed 0.
STEPS, STOPS = 1000, (50, 250, 500, 750, 1000)
_IMAGES, _SENTENCES = 6400, 3200
_RATES = {"mlp": 1e-3, "cnn": 3e-3, "minilm": 1e-4}
_QUIET: dict[str, Any] = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

Figures = dict[str, float]


class Patient(pl.LightningModule):
    """The usual script: Adam, and a plateau scheduler on the validation loss."""

    def __init__(self, network: nn.Module, lr: float, has_scheduler: bool) -> None:
        super().__init__()
        self.network, self._lr, self._has_scheduler = network, lr, has_scheduler

    def training_step(self, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: Batch) -> None:
        logits, labels = self.network(batch[0]), batch[1]
        hits = (logits.argmax(1) == labels).float().mean()
        scores = {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": hits}
        self.log_dict(scores, batch_size=len(labels))

    test_step = validation_step

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self._lr)
        plateau = {
            "scheduler": ReduceLROnPlateau(optimizer, factor=0.3, patience=3),
            "monitor": "loss",
        }
        return [optimizer], [plateau] * self._has_scheduler


def build(name: str, seed: int, data_dir: Path | None) -> tuple[Any, Any]:
    pl.seed_everything(seed, verbose=False)
    task = find_task(name if name == "minilm" else "fashion-mnist").build(
        seed=seed, data_dir=data_dir
    )
    return task.model, task.data


def until_stale(name: str, seed: int, data_dir: Path | None, *pruning: pl.Callback) -> Figures:
    """The best checkpoint's test scores. The fine-tuning validates four times an epoch."""
    (network, data), is_text = build(name, seed, data_dir), name == "minilm"
    if is_text:
        data.train = Random(0).sample(data.train, _SENTENCES)
    else:
        data.train, data.val = (
            Rows(*(x[:_IMAGES] for x in rows.tensors)) for rows in (data.train, data.val)
        )
    if name == "mlp":
        layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        network = nn.Sequential(nn.Flatten(), *layers)
    model = Patient(network, _RATES[name], has_scheduler=not is_text)
    with TemporaryDirectory() as folder:
        judges = (
            EarlyStopping("loss", patience=3 if is_text else 6),
            ModelCheckpoint(folder, monitor="loss"),
        )
        trainer = pl.Trainer(
            max_epochs=200,
            val_check_interval=0.25 if is_text else 1.0,
            callbacks=[*judges, *pruning],
            **_QUIET,
        )
        trainer.fit(model, data)
        [scores] = trainer.test(model, data, ckpt_path="best", verbose=False)
    steps = trainer.global_step
    return {**scores, "steps": steps, "epochs": steps / len(data.train_dataloader())}


def patience(name: str, seed: int, data_dir: Path | None) -> dict[str, Figures]:
    dense = until_stale(name, seed, data_dir)
    # The default shares of a run whose length is known in hindsight.
    shares = {"warmup": 0.1, "ramp": 0.3, "anneal": 0.45}
    phases: dict[str, Any] = {name: round(share * dense["steps"]) for name, share in shares.items()}
    return {
        "dense": dense,
        "default": until_stale(name, seed, data_dir, PDPCallback(0.9, record=False)),
        "chosen phases": until_stale(
            name, seed, data_dir, PDPCallback(0.9, record=False, **phases)
        ),
    }


def landing(stop: int, seed: int, data_dir: Path | None) -> Figures:
    def ask(trainer: pl.Trainer, *_: object) -> None:
        trainer.should_stop |= trainer.global_step == stop

    model, data = build("cnn", seed, data_dir)
    callbacks = [PDPCallback(0.95, record=False), LambdaCallback(on_train_batch_end=ask)]
    trainer = pl.Trainer(
        max_steps=STEPS,
        limit_val_batches=0,
        enable_checkpointing=False,
        callbacks=callbacks,
        **_QUIET,
    )
    trainer.fit(model, data)
    [scores] = trainer.test(model, data, verbose=False)
    return {"accuracy": scores["test/accuracy"], "steps": trainer.global_step}


def cases() -> Iterator[tuple[Any, Any, int]]:
    yield from ((patience, name, seed) for name in _RATES for seed in SEEDS)
    yield from ((landing, stop, seed) for stop in STOPS for seed in SEEDS)


def main(file: Path, data_dir: Path | None = None) -> None:
    found = json.loads(file.read_text("utf-8")) if file.exists() else {}
    for study, case, seed in cases():
        if str(seed) not in (
            runs := found.setdefault(study.__name__, {}).setdefault(str(case), {})
        ):
            runs[str(seed)] = study(case, seed, data_dir)
            write_atomically(file, json.dumps(found, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
