"""The examples in the docs. That of movement pruning is a method of the contract suite."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def documented(name):
    """A method of docs/extending.md."""
    [source] = [x for x in examples(ROOT / "docs/extending.md") if f"class {name}(" in x]
    exec(source, names := {"__name__": __name__})
    return names[name]


Movement = documented("Movement")
