"""The `pdp` command."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pdp_lightning._checks import check_ratio
from pdp_lightning.experiments.bench import CONTENDERS, PARTS
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.quiet import quiet_lightning

_OPTIONAL = {
    "jsonargparse",
    "onnxruntime",
    "onnxscript",
    "optuna",
    "platformdirs",
    "plotly",
    "pyarrow",
    "scipy",
    "sklearn",
    "submitit",
    "transformers",
    "wandb",
    "wandb_workspaces",
}

Call = tuple[str, dict[str, Any]]
"""A command's function as module:name, and its arguments."""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="pdp", description="Compare pruning methods, and ship models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, function in _COMMANDS.items():
        commands.add_parser(name, help=function.__doc__)
    command = parser.parse_args(arguments[:1]).command
    try:
        target, options = _COMMANDS[command](arguments[1:])
        # Only now is torch imported, so that help and mistyped flags are answered at once.
        with quiet_lightning():
            if resolve_name(f"{__package__}.{target}")(**options) is False:
                sys.exit(1)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _OPTIONAL:
            raise
        parser.exit(
            1,
            f"pdp {command} needs the module {error.name}. Install pdp-lightning with its [all] "
            'extra; in a checkout: pip install ".[all]"\n',
        )
    except SetupError as error:
        parser.exit(2, f"pdp {command}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"pdp {command} was interrupted.\n")


def _compare(arguments: list[str]) -> Call:
    """train a task with every method, and compare the results"""
    from pdp_lightning.experiments.parsing import parse_recipe

    return "compare:compare", {"recipe": parse_recipe(arguments)}


def _report(arguments: list[str]) -> Call:
    """build an interactive page from the flip records of any runs"""
    parser = argparse.ArgumentParser(prog="pdp report", description=_report.__doc__)
    parser.add_argument("places", nargs="+", type=Path, metavar="DIR", help="searched recursively")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: DIR/report.html")
    parser.add_argument(
        "--split", choices=["test", "validation"], default="test", help="whose scores are compared"
    )
    return "report.command:report", vars(parser.parse_args(arguments))


def _workspace(arguments: list[str]) -> Call:
    """save a view of the pruning metrics and pictures in a W&B project"""
    parser = argparse.ArgumentParser(prog="pdp workspace", description=_workspace.__doc__)
    parser.add_argument("entity", help="your W&B user or team")
    parser.add_argument("project")
    parser.add_argument(
        "--metrics",
        nargs="+",
        default=["val/accuracy"],
        metavar="NAME",
        help="your own metrics to plot (default: val/accuracy)",
    )
    return "workspace:save_workspace", vars(parser.parse_args(arguments))


def _bench(arguments: list[str]) -> Call:
    """time training steps against dense ones"""
    bench = argparse.ArgumentParser(prog="pdp bench", description=_bench.__doc__)
    bench.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="what to measure (default: all)"
    )
    bench.add_argument(
        "--contenders",
        nargs="+",
        type=str.lower,
        choices=CONTENDERS,
        default=CONTENDERS,
        help="what to time against dense (default: all)",
    )
    bench.add_argument("--sparsity", type=_ratio, default=0.9, metavar="RATIO", help="default: 0.9")
    bench.add_argument(
        "--rounds", type=_count, metavar="N", help="timed turns of each (default: by workload)"
    )
    bench.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda where there is a GPU"
    )
    return "bench.report:bench", vars(bench.parse_args(arguments))


def _inspect(arguments: list[str]) -> Call:
    """print a checkpoint's sparsity by layer, its patterns and its size"""
    parser = argparse.ArgumentParser(prog="pdp inspect", description=_inspect.__doc__)
    parser.add_argument("checkpoint", type=Path, help="or a state dict, or a sparse file")
    return "deploy.inspection:inspect", vars(parser.parse_args(arguments))


def _export(arguments: list[str]) -> Call:
    """turn a checkpoint into a sparse file, an ONNX model or a torch.export program"""
    parser = argparse.ArgumentParser(prog="pdp export", description=_export.__doc__)
    parser.add_argument("checkpoint", type=Path, help="or a state dict, or a sparse file")
    parser.add_argument("out", type=Path, help="ends in .safetensors, .onnx or .pt2")
    parser.add_argument(
        "--model",
        metavar="MODULE:CALLABLE",
        help="builds the model; needed to remove channels, and for .onnx and .pt2",
    )
    parser.add_argument(
        "--input",
        type=_shape,
        metavar="SHAPE",
        help="of one example, such as 3x32x32 (default: the model's example_input_array)",
    )
    parser.add_argument(
        "--int8", action="store_true", help="quantize the linear layers of an .onnx file"
    )
    return "deploy.export:export", vars(parser.parse_args(arguments))


_COMMANDS: dict[str, Callable[[list[str]], Call]] = {
    "compare": _compare,
    "report": _report,
    "workspace": _workspace,
    "bench": _bench,
    "inspect": _inspect,
    "export": _export,
}


def _ratio(text: str) -> float:
    try:
        value: float | str = float(text)
    except ValueError:
        value = text
    try:
        check_ratio("sparsity", value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return float(value)


def _shape(text: str) -> list[int]:
    return [
        _count(side)
        for side in re.split(r"[x\N{MULTIPLICATION SIGN},\s]+", text.lower().strip(" ,()[]"))
    ]


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is no count. Give a whole number, 1 or more.")
    return int(text)
