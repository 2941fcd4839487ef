"""The study of runs that stop early, on a few random images."""

import json
from pathlib import Path

from pdp_lightning.experiments.studies import stops as study
from pdp_lightning.experiments.studies.publish import regenerate
from tests.harness.test_speed import images


def test_it_goes_on_where_it_stopped_and_fills_both_tables(monkeypatch):
    def small(name, seed, data_dir):
        task = images(seed)
        return task.model, task.data

    earlier = {"dense": {"epochs": 1, "loss": 2, "accuracy": 0.5}}
    earlier |= dict.fromkeys(["default", "chosen phases"], earlier["dense"])
    Path("stops.json").write_text(json.dumps({"patience": {"cnn": {"1": earlier}}}))
    changes = {"SEEDS": (1, 2), "STEPS": 8, "STOPS": (2,), "_RATES": {"cnn": 0}, "build": small}
    for name, value in changes.items():
        monkeypatch.setattr(study, name, value)
    study.main(Path("stops.json"))
    found = json.loads(Path("stops.json").read_text())
    first, second = found["patience"]["cnn"].values()
    assert first == earlier
    assert second["dense"]["epochs"] < second["default"]["epochs"] < 200
    assert [2 < run["steps"] <= 8 for run in found["landing"]["2"].values()] == [True, True]
    page = regenerate(
        "<!-- patience table -->\n<!-- end --><!-- landing table -->\n<!-- end -->", Path()
    )
    assert f"| cnn | dense | {(1 + second['dense']['epochs']) / 2:.1f} ±" in page
    assert "| 2 | " in page
