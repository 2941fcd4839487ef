"""The study of finished models, on a small stand-in."""

import json
from pathlib import Path

from pdp_lightning.baselines import Wanda
from pdp_lightning.experiments.studies import finished as study
from pdp_lightning.experiments.studies.publish import regenerate
from tests.compress.test_compress import features, share_of_zeros, stack


def test_it_goes_on_where_it_stopped_and_fills_its_table(monkeypatch):
    def score(model):
        return {"zeros": 100 * share_of_zeros(model)}

    ways = {"earlier": Wanda(0.25), "later": Wanda(0.5)}
    monkeypatch.setitem(
        study.CASES, "stack", lambda _: study.Case(stack(), features(), ways, score)
    )
    earlier = {"stack": {"earlier": {"scores": {"zeros": 7}, "cpu_seconds": 120}}}
    Path("finished.json").write_text(json.dumps(earlier))
    study.main(Path("finished.json"), Path(), ["stack"])
    page = regenerate("<!-- finished table -->\n<!-- end -->", Path())
    for row in ("dense | 0.0 |", "earlier | 7.0 | 2 |", "later | 50.0 |"):
        assert f"| stack | {row}" in page
