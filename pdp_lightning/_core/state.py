"""The stored state: its format, its migrations and what may resume it. See docs/checkpoints.md."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from pdp_lightning._engine.state import State
from pdp_lightning._methods.method import Method
from pdp_lightning._weights.layers import Layer

FORMAT = "pdp-lightning"
VERSION = 2


def stamped(state: State, method: Method) -> State:
    settings = {"settings": method.describe(), "left_out": list(method.left_out)}
    return {"format": FORMAT, "version": VERSION} | settings | state


def find(checkpoint: Mapping[str, Any]) -> State | None:
    """The pruning state in a Lightning checkpoint, whichever method's callback saved it."""
    states = checkpoint.get("callbacks", {}).values()
    return next((s for s in states if isinstance(s, dict) and s.get("format") == FORMAT), None)


def migrated(state: State) -> State:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError("This is no pruning state. Pass what Pruner.state_dict() returned.")
    if state.get("version") == 1:
        return state | {"version": 2, "left_out": _left_out_in_version_1(state["settings"])}
    if state.get("version") != VERSION:
        raise ValueError(
            f"The checkpoint's pruning state has format version {state.get('version')}, and this "
            f"pdp-lightning reads up to version {VERSION}. Upgrade pdp-lightning to use it."
        )
    return state


def resumed_method(method: Method, state: State) -> Method:
    """`method`, with the stored value for each setting that both calls left to the defaults."""
    state = migrated(state)
    now = method.describe()
    if state["settings"]["method"] != now["method"]:
        _refuse_changes(state["settings"], now, ["method"])
    earlier = method.earlier_values()
    saved = earlier | state["settings"]
    left_out = {*state["left_out"], *(earlier.keys() - state["settings"].keys())}
    names = {f.name for f in fields(method)} & saved.keys()
    inherited = {
        name: saved[name]
        for name in names.intersection(left_out, method.left_out)
        if saved[name] != now.get(name)
    }
    now |= inherited
    # Any other setting that the state lacks is one that a user's own method has gained.
    compared = [name for name in now | saved if name in saved or name == "pattern"]
    _refuse_changes(saved, now, compared)
    resumed = replace(method, **inherited)
    resumed.left_out = [name for name in method.left_out if name in left_out]
    return resumed


def check_hyperparameters(state: State, now: Mapping[str, Any]) -> None:
    saved = state.get("hyperparameters", {})
    _refuse_changes(saved, now, saved.keys() & now.keys())


def check_layers(state: State, candidates: Collection[Layer]) -> None:
    shapes = {layer.name: list(layer.param.shape) for layer in candidates if layer.size}
    _refuse(
        "layers",
        [
            f"{name} had shape {entry['shape']}, "
            + (f"has now {shapes[name]}" if name in shapes else "is now missing or not prunable")
            for name, entry in state["layers"].items()
            if shapes.get(name) != entry["shape"]
        ],
    )


def map_tensors(state: State, change: Callable[[Tensor, list[int]], Tensor | None]) -> State:
    """A copy of `state` with `change(tensor, layer's shape)` in place of each tensor."""
    layers = {
        name: entry
        | {"tensors": {k: change(t, entry["shape"]) for k, t in entry["tensors"].items()}}
        for name, entry in state["layers"].items()
    }
    return state | {"layers": layers}


def copies(state: State, kind: str) -> dict[str, Tensor]:
    return {name: entry["tensors"][kind].clone() for name, entry in state["layers"].items()}


def total_flips(state: State) -> int:
    numbers = [entry["numbers"] for entry in state["layers"].values()]
    return sum(row.get("regrown", 0) + row.get("dropped", 0) for row in numbers)


def _left_out_in_version_1(settings: Mapping[str, Any]) -> list[str]:
    """It does not say, so these are the settings that stand at the defaults it had."""
    method, pattern = settings["method"], settings.get("pattern", "")
    grouped = ":" in pattern or pattern == "channel"
    cold = 0.1 if pattern == "channel" else 0.001
    defaults = dict.fromkeys(["warmup", "ramp", "anneal", "tau", "update_every", "pruned_gradient"])
    defaults |= {
        "allocation": "uniform" if grouped else "global",
        "schedule": "sigmoid" if method == "OptG" else "cubic",
        "temperature": 1.0 if grouped else 0.3,
        "final_temperature": min(settings.get("temperature") or cold, cold),
        "s_init": -5.0,
        "seed": 0,
    }
    return [name for name in defaults if name in settings and settings[name] == defaults[name]]


def _refuse_changes(saved: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> None:
    changed = [name for name in names if saved.get(name) != now.get(name)]
    _refuse("settings", [f"{n} was {saved.get(n)!r}, is now {now.get(n)!r}" for n in changed])


def _refuse(what: str, differences: list[str]) -> None:
    if differences:
        raise ValueError(
            f"This run cannot continue the saved one, as its pruning {what} differ: "
            f"{'; '.join(differences)}. Restore them, or start a new run from the saved weights: "
            "load those alone, as load_from_checkpoint does, and call fit without ckpt_path."
        )
