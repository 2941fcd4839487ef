"""The records and results under some folders, named and ordered for a reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pdp_lightning._flips.charts import method_key
from pdp_lightning._flips.record import FILES, Record
from pdp_lightning.experiments.methods import NAMES
from pdp_lightning.experiments.results import Result

_RESULT_FILES = f"results/{'[0-9a-f]' * 16}.json"


@dataclass(frozen=True)
class Run:
    name: str
    record: Record
    result: Result | None


@dataclass
class Findings:
    runs: list[Run]
    results: list[Result]
    unreadable: list[str]


def search(places: Sequence[Path]) -> Findings:
    unreadable: list[str] = []
    results: dict[str, Result] = {}
    for path in _files(places, _RESULT_FILES):
        try:
            results[path.stem] = Result.load(path)
        except (OSError, ValueError) as error:
            unreadable.append(str(error))
    records: dict[Path, Record] = {}
    for path in _files(places, FILES):
        try:
            records[path] = Record.load(path)
        except (OSError, ValueError) as error:
            unreadable.append(str(error))

    # A resumed run holds the whole story, also of the attempt that it went on from.
    latest = {record.id: record for record in records.values()}
    runs = [
        Run(_name(path, record, result := results.get(path.parent.name)), record, result)
        for path, record in records.items()
        if record.finished or record is latest[record.id]
    ]
    return gather(runs, results.values(), unreadable)


def gather(runs: Iterable[Run], results: Iterable[Result], unreadable: list[str]) -> Findings:
    ordered, seen = [], Counter[str]()
    for run in sorted(runs, key=_run_order):
        seen[run.name] += 1
        ordered.append(
            replace(run, name=f"{run.name} ({seen[run.name]})") if seen[run.name] > 1 else run
        )
    ranked = sorted(results, key=lambda run: (_rank(run.config["method"]["name"]), run.label))
    return Findings(ordered, ranked, unreadable)


def _files(places: Sequence[Path], pattern: str) -> list[Path]:
    """Oldest first."""
    found = {path.resolve() for place in places for path in place.rglob(pattern)}
    found |= {place.resolve() for place in places if place.is_file() and pattern == FILES}
    return sorted(found, key=lambda path: path.stat().st_mtime_ns)


def _name(path: Path, record: Record, result: Result | None) -> str:
    if result:
        return result.name
    return record.name or f"{record.method} ({path.parent.parent.name}/{path.parent.name})"


def _run_order(run: Run) -> tuple[int, float, int, str]:
    seed = run.result.config["seed"] if run.result else 0
    sparsity = run.record.settings["sparsity"] or 0
    return seed, -sparsity, _rank(method_key(run.record.method)), run.name


def _rank(method: str) -> int:
    return NAMES.index(method) if method in NAMES else len(NAMES)
