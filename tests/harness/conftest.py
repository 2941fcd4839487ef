from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdp_lightning.experiments.tracking import Tracker
from tests.support.training import Recorder


@pytest.fixture(autouse=True)
def _importable_in_workers(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def without_wandb(monkeypatch):
    """Starting a W&B run takes longer than these trainings. test_command.py uses the real one."""

    @contextmanager
    def run(self, trial):
        logger = Recorder()
        logger.experiment = SimpleNamespace(summary={})
        yield logger

    monkeypatch.setattr(Tracker, "run", run)
    monkeypatch.setattr(Tracker, "log_summary", lambda *args: None)
