"""The report, in a real browser."""

import re
import shutil
from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from playwright.sync_api import sync_playwright
from torch import nn

from pdp_lightning import PDPCallback, soft_mask, threshold
from pdp_lightning._flips import run_charts
from pdp_lightning._flips.grid import flip_grid
from pdp_lightning._flips.record import Record
from pdp_lightning.baselines import STRCallback
from pdp_lightning.experiments.recipe import Recipe
from pdp_lightning.experiments.results import Result
from pdp_lightning.experiments.training import run_trial
from pdp_lightning.experiments.trials import expand
from tests.support.commands import OWN, pdp, refused
from tests.support.records import read
from tests.support.training import Net, fit, mlp

HOSTILE = "</script><img src=x onerror=alert(1)><b>%{y}{{data}}"


@contextmanager
def opened(path):
    """Fails on any console message, dialog or request."""
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chrome"])), None)
    if program is None:
        pytest.skip("needs chromium on the PATH")
    events, url = [], Path(path).resolve().as_uri()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1366, "height": 9000})
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(str(event)))
        page.on(
            "request", lambda r: r.url.startswith(("data:", "blob:", url)) or events.append(r.url)
        )
        page.goto(url)
        page.wait_for_function("() => !pending.size")
        yield page
        browser.close()
    assert events == []


def plotted(page, section, key="y"):
    """For each chart of the section, the values of each trace."""
    script = "(plots, key) => plots.map(plot => plot.data.map(trace => trace[key]))"
    return page.eval_on_selector_all(f"#{section} .plot", script, key)


def close(values):
    return pytest.approx(np.asarray(values).tolist(), rel=1e-5, abs=1e-12)


def slide(page, selector, value):
    script = "(input, value) => { input.value = value; input.dispatchEvent(new Event('input')) }"
    page.eval_on_selector(selector, script, value)


def test_a_comparison_shows_its_records_and_answers_its_controls():
    recipe = Recipe(
        f"{OWN}:task", methods=["dense", "pdp", "str"], sparsity=[0.5, 0.8], seeds=[0, 1]
    )
    recipe.trainer.max_epochs = 5
    for trial in (trials := expand(recipe)):
        run_trial(trial, None)
    by_name = {trial.name: trial for trial in trials}
    records = [read(by_name[f"{method}-0.8-seed0"].log_dir) for method in ("pdp", "str")]
    pdp("report runs")

    with opened("runs/report.html") as page:
        scores = [
            [
                Result.load(by_name[f"pdp-{target}-seed{seed}"].result_path).metrics.test
                for seed in (0, 1)
            ]
            for target in (0.5, 0.8)
        ]
        assert plotted(page, "comparison")[0][1] == close(np.mean(scores, 1))
        assert plotted(page, "comparison", "error_y")[0][1]["array"] == close(
            np.std(scores, 1, ddof=1)
        )
        for chart, kind in zip(plotted(page, "flips"), ("regrown", "dropped"), strict=True):
            assert chart == [record.points(kind).sum(1).tolist() for record in records]
        sparsity, metric, _ = plotted(page, "progress")
        assert sparsity[0] == close(records[0].points("pruned").sum(1) / 9)
        assert metric[1] == close([value for _, value in records[1].metrics["val_loss"]])
        for [rates], record in zip(plotted(page, "heat_map", "customdata"), records, strict=True):
            assert np.ravel(rates) == close((record.flips()[1:] / [300, 500, 100]).T.ravel())
        assert plotted(page, "layers")[1][0] == close(records[1].points("pruned")[-1] / [3, 5, 1])
        colours = [
            [m["color"] for m in plotted(page, s, "marker")[0]][-2:]
            for s in ("comparison", "flips", "settling")
        ]
        assert colours == [["#0072B2", "#D55E00"]] * 3

        page.get_by_label("pdp-0.8-seed1", exact=True).check()
        assert plotted(page, "flips", "name")[0] == [
            "pdp-0.8-seed0",
            "str-0.8-seed0",
            "pdp-0.8-seed1",
        ]
        check_grid(page, records)
        check_lab(page, records[0])


def check_grid(page, records):
    for epoch in (1, 2):
        slide(page, "#frame", epoch - 1)
        for [cells], record in zip(plotted(page, "grid", "customdata"), records, strict=True):
            layout = flip_grid(record).layout
            assert (
                np.array(cells)[layout >= 0]
                == record.arrays["frames/cells"][epoch][layout[layout >= 0]]
            ).all()
            assert sorted(layout[layout >= 0]) == list(range(900))
    page.clock.install()
    page.click("#play")
    page.clock.run_for(10_000)
    assert (page.input_value("#frame"), page.inner_text("#play")) == ("4", "Play")
    last = records[0].flips()[33:].sum()
    assert page.inner_text("#grid h3") == f"pdp-0.8-seed0, epoch 5: {last} flips"


def check_lab(page, record):
    weight = torch.tensor(record.arrays["specimen/1/crop"]).double()
    for ratio, power in ((0.5, -1), (0.9, 0)):
        slide(page, "#lab-ratio", ratio)
        slide(page, "#lab-temperature", power)
        t = threshold(weight, ratio)
        tau = 10**power * t.item() ** 2
        x = torch.tensor(plotted(page, "lab", "x")[0][0]).double().requires_grad_()
        (masked := x * (mask := soft_mask(x, t, tau))).sum().backward()
        for [soft, _], expected in zip(
            plotted(page, "lab")[:3], (mask, x.grad, masked), strict=True
        ):
            assert soft == pytest.approx(expected.tolist(), abs=1e-3)
        assert np.count_nonzero(plotted(page, "lab", "z")[5][0]) == round(500 * (1 - ratio))


@pytest.mark.filterwarnings("ignore:Training was interrupted", "ignore:Wide")
def test_a_users_own_runs_with_markup_in_their_names(capsys):
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + 0 / (self.global_step - 20)

    def build():
        return nn.Sequential(OrderedDict({HOSTILE[-26:]: mlp()}))

    fit(PDPCallback(0.8, tau=0.05, record="logs/a"), model=Net(build))
    [path] = Path("logs/a").iterdir()
    replace(Record.load(path), name=HOSTILE).save(path)
    with pytest.raises(ZeroDivisionError):
        fit(STRCallback.published(-3), model=Failing(), logger=CSVLogger("logs"))
    Path("logs/flips-0.npz").write_text("damaged")
    pdp("report logs --out 'my report.html'")
    output = " ".join(capsys.readouterr().out.split())
    assert f"{HOSTILE}: Wide soft-to-hard gap" in output
    assert "flips-0.npz is damaged" in output

    with opened("my report.html") as page:
        assert page.locator("img, #run-table b").count() == 0
        assert f"{HOSTILE}\tfinished\t40" in page.inner_text("#run-table")
        assert "STR (lightning_logs/version_0)\tunfinished\t20" in page.inner_text("#run-table")
        assert page.text_content("#flips .legendtext") == HOSTILE
        assert page.text_content("#heat_map g.ytick").endswith(f"{HOSTILE[-26:]}.0")
        assert page.inner_text("#warnings").startswith(f"{HOSTILE}. Wide soft-to-hard gap")
        assert "flips-0.npz is damaged" in page.inner_text("#problems")
        assert page.is_hidden("#comparison")


@pytest.mark.filterwarnings("ignore:Nearly empty")
def test_the_largest_records_fit_a_page_of_15_megabytes():
    """A real run of 1,000 layers, with its time axes filled to their limits with busy numbers."""
    deep = Net(lambda: nn.Sequential(*(nn.Linear(12, 12, bias=False) for _ in range(1000))))
    fit(PDPCallback(0.5, record="real"), model=deep, max_steps=2)
    record, random = read(), np.random.default_rng(0)
    for kind, length in (("points", 129), ("frames", 25)):
        for name in [name for name in record.arrays if name.startswith(kind)]:
            record.arrays[name] = record.arrays[name][-1:].repeat(length, 0)
        record.arrays[f"{kind}/step"] = np.arange(length) * 10_000
    for name in ("points/regrown", "points/dropped", "frames/cells"):
        record.arrays[name] = random.integers(100_000, size=record.arrays[name].shape)
    for number in range(4):
        replace(record, id=str(number)).save(Path(f"many/flips-{number}.npz"))
    pdp("report many")
    assert Path("many/report.html").stat().st_size < 15e6
    assert run_charts.heat_map(record)[0].note.startswith("Each row pools 17 layers")
    with opened("many/report.html") as page:
        assert re.search("[23] of 4 runs have these views", page.inner_text("#thinned"))
        assert len(plotted(page, "grid")) == 2


@pytest.mark.parametrize(("place", "message"), [("nowhere", "does not exist"), (".", "record=")])
def test_nothing_to_report(place, message, capsys):
    assert message in refused(f"report {place}", capsys)
