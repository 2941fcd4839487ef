"""The `pdp` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from pdp_lightning._engine.settings import check_ratio
from pdp_lightning.experiments.bench import CONTENDERS, PARTS
from pdp_lightning.experiments.methods import NAMES
from pdp_lightning.experiments.quiet import quiet_lightning

_OPTIONAL = {"sklearn", "transformers", "wandb"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    command = options.pop("command")
    try:
        with quiet_lightning():
            if command == "compare":
                from pdp_lightning.experiments.compare import compare

                compare(**options)
            else:
                from pdp_lightning.experiments.bench.report import bench

                bench(**options)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _OPTIONAL:
            raise
        parser.exit(
            1,
            f"pdp {command} needs the module {error.name}. Install pdp-lightning with its [all] "
            'extra; in a checkout: pip install ".[all]"\n',
        )
    except OSError as error:
        if command != "compare":
            raise
        parser.exit(1, f"pdp compare: {error}. Check that --out can be written to.\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pdp", description="Compare and time pruning methods.")
    commands = parser.add_subparsers(dest="command", required=True)

    compare = commands.add_parser("compare", help="train every method on scikit-learn's digits")
    compare.add_argument(
        "--sparsity",
        dest="sparsities",
        nargs="+",
        type=_ratio,
        default=[0.9, 0.98],
        metavar="RATIO",
        help="fractions of the weights to prune (default: 0.9 0.98)",
    )
    compare.add_argument(
        "--seeds", nargs="+", type=_seed, default=[0, 1, 2], metavar="N", help="default: 0 1 2"
    )
    compare.add_argument(
        "--methods", nargs="+", type=str.lower, choices=NAMES, default=NAMES, help="default: all"
    )
    compare.add_argument(
        "--out",
        type=Path,
        default=Path("runs"),
        metavar="DIR",
        help="folder for results.csv and the W&B runs (default: runs)",
    )
    compare.add_argument(
        "--wandb-project", metavar="NAME", help="log to this W&B project (default: stay offline)"
    )

    bench = commands.add_parser("bench", help="time training steps against dense ones")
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
    return parser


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


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is no count. Give a whole number, 1 or more.")
    return int(text)


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"{text!r} is no seed. Give whole numbers, such as 0 1 2.")
    return int(text)
