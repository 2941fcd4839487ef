import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_wheel_holds_one_package_and_runs_on_its_own(tmp_path):
    source = tmp_path / "source"
    for folder in ("pdp_lightning", "baselines", "experiments", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__py*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    python("-m", "build", "--wheel", "--no-isolation", source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path / "site")
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"pdp_lightning"}
    assert "pdp_lightning/py.typed" in names

    script = """
import sys
from importlib.metadata import distribution
import pdp_lightning, pdp_lightning.baselines
assert not {"wandb", "sklearn", "pdp_lightning.experiments"} & set(sys.modules)
[command] = distribution("pdp-lightning").entry_points
command.load()(["compare", "--methods", "pdp", "--sparsity", "0.5", "--seeds", "0"])
print(command.name, sys.modules["pdp_lightning.experiments.compare"].__file__)
sys.modules["sklearn.datasets"] = None
for name in ("compare", "digits"):
    del sys.modules[f"pdp_lightning.experiments.{name}"]
    delattr(pdp_lightning.experiments, name)
command.load()(["compare"])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "OMP_NUM_THREADS": "1"}
    result = python("-c", script, env=environment)
    assert f"pdp {tmp_path / 'site/pdp_lightning/experiments/compare.py'}" in result.stdout
    assert "pdp,0,0.5,0.5," in (tmp_path / "runs/results.csv").read_text()
    assert "[all] extra" in result.stderr
