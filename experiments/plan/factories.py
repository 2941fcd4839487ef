"""Tasks, methods and models, found by name: a bundled one, or `module:callable`."""

from __future__ import annotations

import ast
import hashlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pdp_lightning import Method
from pdp_lightning.custom import PruningCallback
from pdp_lightning.experiments import tasks
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.plan.methods import CALLBACKS, NAMES, RIVALS
from pdp_lightning.experiments.plan.typed import whole
from pdp_lightning.experiments.tasks import TASKS


@dataclass(frozen=True)
class Factory:
    name: str
    build: Callable[..., Any]
    bundled: bool

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.build).parameters

    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.build).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    def check(self, arguments: Mapping[str, Any], *positional: Any) -> None:
        signature = inspect.signature(self.build)
        try:
            signature.bind(*positional, **arguments)
        except TypeError as error:
            known = ", ".join(signature.parameters) or "none"
            raise SetupError(f"{self.name}: {error}. Its arguments: {known}.") from None

    def typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A task's arguments, with whole numbers where it asks for them."""
        parameters, typed = inspect.signature(self.build).parameters, dict(arguments)
        for name in arguments.keys() & parameters.keys() - {"seed"}:
            flag, value, parameter = f"--task-args.{name}", typed[name], parameters[name]
            counts = parameter.annotation in (int, "int")
            counts |= parameter.annotation is parameter.empty and type(parameter.default) is int
            if counts and self.bundled:
                typed[name] = whole(flag, value, least=int(name != "workers"))
            elif counts and isinstance(value, float) and value.is_integer():
                typed[name] = int(value)
            elif self.bundled and parameter.annotation == "float" and not _is_amount(value):
                raise SetupError(f"{flag} must be a number, 0 or more, not {value!r}.")
        return typed

    def source_digest(self) -> str | None:
        """For a user's own module, so that editing it is not answered with old results."""
        if self.bundled:
            return None
        file = getattr(sys.modules[self.name.partition(":")[0]], "__file__", None)
        return file and hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


def formulas_digest(method: Method) -> str:
    """Of the files with a bundled method's formulas. Comments and layout do not count."""
    kinds = (kind for kind in type(method).__mro__ if issubclass(kind, Method))
    digest = hashlib.sha256()
    for name in sorted({x.__module__ for x in kinds if not issubclass(x, PruningCallback)}):
        tree = ast.parse(inspect.getsource(sys.modules[name]))
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value = ast.Constant(None)  # A docstring.
        digest.update(ast.unparse(tree).encode())
    return digest.hexdigest()[:16]


def find_task(name: str) -> Factory:
    if name in TASKS:
        return Factory(name, resolve_name(f"{tasks.__name__}.{TASKS[name]}"), bundled=True)
    return _users(name, "task", list(TASKS))


def find_method(name: str) -> Factory:
    if path := (CALLBACKS | RIVALS).get(name):
        return Factory(name, resolve_name(path), bundled=True)
    return _users(name, "method", [*NAMES, *RIVALS])


def find_model(name: str) -> Factory:
    return _users(name, "model", [])


@contextmanager
def importing_from_here() -> Iterator[None]:
    """Find modules in the working directory, as `python -m` does and a console script does not."""
    sys.path.insert(0, here := os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(here)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _users(name: str, kind: str, bundled: list[str]) -> Factory:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        choose = f"Choose from {', '.join(bundled)}, or name your own" if bundled else "Name it"
        raise SetupError(
            f"{name!r} is no {kind}. {choose} as module:callable, such as my_file:build for "
            "`build` in my_file.py."
        )
    try:
        __import__(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise SetupError(
            f"{name}: there is no module {module}. Run from the folder that holds it, or install "
            "it, and write its name without .py."
        ) from None
    try:
        build = resolve_name(name)
    except AttributeError as error:
        raise SetupError(f"{name}: {error}. Correct the name after the colon.") from None
    if not callable(build):
        raise SetupError(f"{name} is a {type(build).__name__}. Name a function that builds it.")
    return Factory(name, build, bundled=False)
