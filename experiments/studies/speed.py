"""Trains each row, scores its ONNX files, and times them: `python -m ... FILE FOLDER [DATA]`.

FILE gets the figures, and FOLDER the models. It goes on where it stopped.
"""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor

from pdp_lightning import count_macs
from pdp_lightning.experiments.plan.factories import find_task
from pdp_lightning.experiments.studies.ways import WAYS, example_of
from pdp_lightning.experiments.tasks.task import Task
from pdp_lightning.export import as_int8, as_onnx, median_seconds, onnx_runner, quantized
from pdp_lightning.files import write_atomically

_TIMED_BATCHES, _CALIBRATION_BATCHES, _PATIENCE_SECONDS = 4, 8, 20
SEEDS = (0, 1, 2)


class Row(NamedTuple):
    task: str
    way: str
    macs: float
    options: dict[str, Any]

    def name(self, seed: int) -> str:
        return f"{self.task}-{self.way}-{self.macs:g}-seed{seed}"


def rows() -> Iterator[Row]:
    for task, budgets, round_to, dense_share in (
        ("minilm", (0.3, 0.15), 16, 0.5),
        ("fashion-mnist", (0.3, 0.15), 4, 0.25),
    ):
        yield Row(task, "dense", 1, {})
        for macs in budgets:
            options = {"round_to": round_to}  # Kernels are far slower on odd widths.
            yield Row(task, "pdp", macs, options)
            yield Row(task, "smaller", macs, options)
            yield Row(task, "torch_pruning", macs, options | {"dense_share": dense_share})


def build(name: str, seed: int, data_dir: Path | None) -> Task:
    pl.seed_everything(seed, verbose=False)
    task = find_task(name).build(seed=seed, data_dir=data_dir)
    task.trainer["precision"] = "bf16-mixed" if name == "minilm" else "32-true"
    return task


def train(row: Row, seed: int, folder: Path, data_dir: Path | None) -> None:
    task = build(row.task, seed, data_dir)
    example = example_of(task)
    before = count_macs(task.model.get_submodule("network"), example)
    network = WAYS[row.way](task, row.macs, **row.options)
    found: dict[str, Any] = row._asdict() | {"seed": seed}
    found["measured_macs"] = count_macs(network, example) / before
    exact = as_onnx(network, example)
    rounded = as_int8(exact, example) if isinstance(example, dict) else _calibrated(exact, task)
    for kind, content in (("fp32", exact), ("int8", rounded)):
        write_atomically(folder / f"{row.name(seed)}.{kind}.onnx", content)
        model, batches = onnx_runner(content), _batches(task, "test")
        hits = torch.cat([model(inputs)[0].argmax(1) == labels for inputs, labels in batches])
        found[kind] = {"accuracy": hits.double().mean().item()}
    write_atomically(folder / f"{row.name(seed)}.json", json.dumps(found).encode())


def timed(name: str, folder: Path, data_dir: Path | None) -> list[dict[str, Any]]:
    """All of a task's models take turns on the same batches."""
    example_of(task := build(name, 0, data_dir))
    batches = [inputs for inputs, _ in islice(_batches(task, "test"), _TIMED_BATCHES)]
    paths = [folder / f"{r.name(seed)}.json" for r in rows() if r.task == name for seed in SEEDS]
    runs = {path: json.loads(path.read_text("utf-8")) for path in paths}
    files = [(path, kind) for path in paths for kind in ("fp32", "int8")]
    models = [onnx_runner(path.with_suffix(f".{kind}.onnx").read_bytes()) for path, kind in files]
    calls: Any = [lambda model=model: list(map(model, batches)) for model in models]
    for (path, kind), seconds in zip(files, median_seconds(calls, _PATIENCE_SECONDS), strict=True):
        runs[path][kind]["ms"] = 1000 * seconds / len(batches)
    return list(runs.values())


def _batches(task: Task, split: str) -> Iterator[tuple[Any, Tensor]]:
    return iter(getattr(task.data, f"{split}_dataloader")())


def _calibrated(onnx_file: bytes, task: Task) -> bytes:
    """Convolutions gain from int8 only with fixed ranges for their inputs."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    def quantize(model: Any, path: Path) -> None:
        batches = islice(_batches(task, "train"), _CALIBRATION_BATCHES)
        feeds = ({model.graph.input[0].name: inputs.numpy()} for inputs, _ in batches)
        reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
        quantize_static(model, path, reader(), per_channel=True, activation_type=QuantType.QUInt8)

    return quantized(onnx_file, quantize)


def main(file: Path, folder: Path, data_dir: Path | None = None) -> None:
    import onnxruntime

    for seed in SEEDS:
        for row in rows():
            if not (folder / f"{row.name(seed)}.json").exists():
                train(row, seed, folder, data_dir)
    tasks = dict.fromkeys(row.task for row in rows())
    found = {
        "environment": f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"ONNX Runtime {onnxruntime.__version__}",
        "runs": [run for name in tasks for run in timed(name, folder, data_dir)],
    }
    write_atomically(file, json.dumps(found, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
