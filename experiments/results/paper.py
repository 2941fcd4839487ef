"""A comparison's table and figures, as a paper takes them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pdp_lightning.experiments.results.result_file import replace_ours
from pdp_lightning.experiments.results.summary import Summary
from pdp_lightning.experiments.results.tables import in_markdown
from pdp_lightning.experiments.results.verdicts import verdicts
from pdp_lightning.files import MARK
from pdp_lightning.flips import Chart, as_pdf

_MARK = "Written by pdp compare, which replaces it."


def write_paper(out: Path, summary: Summary, figures: Mapping[str, Chart]) -> None:
    narrow = summary.table(without=("of all %", "gap", "flips", "time s"))
    latex = f"% {_MARK} It needs \\usepackage{{booktabs}}.\n{narrow.latex()}"
    replace_ours(out / "results.tex", latex.encode())

    parts = ["".join(f"- {in_markdown(text)}\n" for text in verdicts(summary))]
    parts += [table.markdown() for table in (summary.table(), summary.tuning_table()) if table]
    replace_ours(out / "results.md", "\n".join([f"<!-- {_MARK} -->", *parts]).encode())

    for name, chart in figures.items():
        replace_ours(out / f"results-{name}.pdf", as_pdf(chart), _is_our_figure)


def _is_our_figure(path: Path) -> bool:
    return f"/Creator ({MARK})".encode() in path.read_bytes()
