"""What `pdp report` does and says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from pdp_lightning._flips.advice import advise
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.report.build import write_report
from pdp_lightning.experiments.report.runs import Run, search


def report(places: Sequence[Path], out: Path | None, split: str) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    for place in places:
        if not place.exists():
            raise SetupError(f"{place} does not exist. Name a run's folder, or one above it.")
    findings = search(places, split)
    if not (findings.runs or findings.comparisons):
        raise SetupError(
            " ".join(findings.unreadable)
            or f"There is no flip record in {', '.join(map(str, places))}. A run writes one into "
            "its logger's folder, or into the folder given as PDPCallback(record=...)."
        )
    out = out or (places[0].parent if places[0].is_file() else places[0]) / "report.html"
    try:
        write_report(findings, out)
    except OSError as error:
        raise SetupError(f"{error}. Name a file that can be written with --out.") from error
    for problem in findings.unreadable:
        console.print(f"Left out: {problem}", style="red")
    print_warnings(findings.runs, console)
    console.print(f"Report: {out}")


def print_warnings(runs: Sequence[Run], console: Console) -> None:
    """Each kind once, as a comparison can have dozens of runs."""
    kinds = defaultdict(list)
    for run in runs:
        for text in advise(run.record):
            kinds[text.partition(":")[0]].append((run.name, text))
    for (name, text), *others in kinds.values():
        more = f" The report says the same of {len(others)} more." if others else ""
        console.print(f"{name}: {text}{more}", style="yellow", soft_wrap=False)
