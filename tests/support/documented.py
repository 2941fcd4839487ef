"""The examples in the docs. That of movement pruning is a method of the contract suite."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


[_source] = [x for x in examples(ROOT / "docs/extending.md") if x.startswith("# movement.py")]
exec(_source, _names := {"__name__": __name__})
Movement = _names["Movement"]
