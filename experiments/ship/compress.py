"""From a Hugging Face model and some inputs to a folder that loads without this library."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from filelock import FileLock, Timeout

from pdp_lightning import compress
from pdp_lightning.experiments.console import plain_console, say
from pdp_lightning.experiments.errors import SetupError, as_setup_error
from pdp_lightning.experiments.plan.methods import FOR_COMPRESS
from pdp_lightning.experiments.results.tables import in_markdown
from pdp_lightning.experiments.ship import folder, hub
from pdp_lightning.experiments.ship.inputs import Batch, Data, as_seen, read_batches
from pdp_lightning.experiments.ship.rivals import Form, compare, int8_file

INT8_FILE = "model.int8.onnx"
_MOST_BATCHES = {True: 512, False: 128}  # By whether the model shrinks. One for each step.


@dataclass
class Request:
    model: str
    data: Path
    columns: list[str] | None
    out: Path
    speedup: float | None
    macs: float | None
    sparsity: float | None
    pattern: str | None
    even: bool
    method: str
    steps: int | None
    lr: float | None
    batch_size: int | None
    max_length: int
    device: str | None
    int8: bool
    compare: bool

    @property
    def shrinks(self) -> bool:
        if self.pattern:
            return self.pattern in ("channel", "head")
        return bool(self.macs or self.speedup)

    def build_method(self) -> Any:
        goal = {"sparsity": self.sparsity, "macs": self.macs, "pattern": self.pattern}
        goal["speedup"] = self.speedup
        if self.shrinks:
            goal["pattern"] = self.pattern or "channel"
            goal["allocation"] = "uniform" if self.even else None
        return resolve_name(FOR_COMPRESS[self.method])(**goal)


def compress_to_folder(request: Request) -> None:
    out = request.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SetupError(f"{request.out} is in the way. Move it, or choose another --out.")
    work = out.with_name(f".{out.name}.partial")
    with as_setup_error(), hub.without_progress_bars():
        method = request.build_method()
        kept, left_out = folder.belongings(request.model, hub.has_head(request.model))
        dense = hub.load_model(request.model, folder.MODULES in kept).to(_device(request.device))
        preprocessor = hub.load_preprocessor(request.model, dense)
        most = max(request.steps or 0, _MOST_BATCHES[request.shrinks])
        sizes = request.batch_size, request.max_length, most
        data = Data(request.data.expanduser(), request.columns, *sizes)
        batches, held = read_batches(data, dense, preprocessor)
        say(f"The model sees an input as {as_seen(batches[0], preprocessor)}.")
        # It shows before the work whether --int8 can be done.
        rival = _int8_rival(dense, held[0], is_needed=True) if request.int8 else None
        work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(work / "lock").acquire(timeout=0)
        except Timeout:
            raise SetupError(f"Another pdp compress is writing {request.out}.") from None
        with lock:
            say("If this is interrupted, the same command goes on where it stopped.")
            small = _compressed(request, dense, batches, method, work)
            shutil.rmtree(new := work / "model", ignore_errors=True)
            folder.write_folder(new, small, kept)
            small = hub.load_model(str(new)).to(dense.device)  # What the user will get.
            forms = {"pruned": Form.in_torch(small)}
            if request.int8:
                (new / INT8_FILE).write_bytes(content := int8_file(small, held[0]))
                forms["pruned, int8 (ONNX)"] = Form.in_onnx(content)
            if request.compare:
                rival = rival or _int8_rival(dense, held[0], is_needed=False)
                forms = {**rival, "bfloat16": Form.in_bfloat16(dense), **forms}
            table = compare(dense, {"dense": Form.in_torch(dense), **forms}, held)
            count = sum(len(batch[dense.main_input_name]) for batch in held)
            notes = f"Against the dense model on {count} inputs that were held back."
            notes += f" {_closing(request, dense)}"
            folder.write_card(new, f"{_heading(request)}\n\n{table.markdown()}\n{notes}\n")
            folder.move_into_place(new, out)
        shutil.rmtree(work)
    say(f"Wrote {request.out}.")
    if left_out:
        say(f"Left out, as they may describe the dense model: {', '.join(left_out)}.")
    plain_console().print(table.for_terminal())
    say(notes)


def _heading(request: Request) -> str:
    local = Path(request.model)
    name = in_markdown(local.resolve().name if local.is_dir() else request.model)
    goals = {x: getattr(request, x) for x in ("speedup", "macs", "sparsity", "pattern", "method")}
    flags = " ".join(f"--{flag} {value}" for flag, value in goals.items() if value is not None)
    return f"# {name}, pruned\n\nMade by `pdp compress {flags}`, from inputs without labels."


def _compressed(request: Request, dense: Any, batches: list[Batch], method: Any, work: Path) -> Any:
    try:
        return compress(dense, batches, method, steps=request.steps, lr=request.lr, resume=work)
    except ValueError:
        if not any(work.glob("*.pt")):  # The goal was refused, and there is nothing to go on from.
            shutil.rmtree(work, ignore_errors=True)
        raise


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise SetupError(f"There is no device {name} ({error}). Give cpu or cuda.") from error


def _int8_rival(dense: Any, example: Batch, is_needed: bool) -> dict[str, Form]:
    """It also shows, before the work, whether --int8 can be done."""
    try:
        return {"int8 (ONNX)": Form.in_onnx(int8_file(dense, example))}
    except (ValueError, ModuleNotFoundError) as error:
        if is_needed:
            raise
        say(f"int8 is left out of the comparison: {str(error).splitlines()[0]}")
        return {}


def _closing(request: Request, dense: Any) -> str:
    device = dense.device.type
    place = "Timed on cpu" if device == "cpu" else f"Timed on {device}, and ONNX on the CPU"
    if request.shrinks:
        return f"{place}."
    return (
        f"{place}. Zeros take as much space and time as other weights do here. `pdp export` "
        "stores them in a smaller file, and --speedup gives a faster model."
    )
