"""Pruning in any training loop. Every host is built on these three calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from pdp_lightning._checks import check_steps
from pdp_lightning._core import state as stored
from pdp_lightning._core import warnings
from pdp_lightning._core.delivery import deliver_model
from pdp_lightning._core.metrics import measure
from pdp_lightning._core.optimizers import check_optimizers, has_overflowed, unwrapped
from pdp_lightning._core.roster import Roster
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State, capture, restore
from pdp_lightning._flips.keeper import RecordKeeper
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.schedule import Clock, Plan
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._weights.blocks import Array, Block
from pdp_lightning._weights.shards import is_sharded, local, reshard


class Pruner:
    """Prunes `model` as `method` says, through three calls in each step:

        pruner.before_forward()
        loss(model, batch).backward()
        pruner.before_step()  # Clip gradients after this.
        optimizer.step()
        pruner.after_step()  # The model now holds the hard-pruned weights.

    Args:
        optimizer: One, or a list of several.
        method: Such as `PDP(0.9)`.
        steps: How many optimizer steps the run has. Without it, give the phases in steps.
        steps_per_epoch: For phases in epochs.
        example_input: For channels, heads or `macs`: the model's argument, or a tuple or dict.
        record: A folder for the flip record, which `pdp report` reads.
    """

    _converted: list[Block] | None = None
    """The blocks of the last `before_step`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        method: Method,
        steps: int | None = None,
        *,
        steps_per_epoch: int | None = None,
        example_input: object = None,
        record: str | Path | None = None,
    ) -> None:
        if not isinstance(method, Method) or hasattr(method, "state_key"):
            raise TypeError(
                f"Pruner takes a method, such as PDP(0.9), not {type(method).__name__}."
            )
        if not isinstance(record, str | Path | None):
            raise ValueError(f"record must be a folder, not {record!r}.")
        check_steps("steps", steps)
        check_steps("steps_per_epoch", steps_per_epoch)
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        replicated = any(isinstance(module, DistributedDataParallel) for module in model.modules())
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_forward_module"):
            model = model.module  # type: ignore[assignment]  # The second kind is Fabric's.
        self._set_up(model, optimizers, method, Clock(steps_per_epoch, None, steps), replicated)
        self._folder: Callable[[], Path | None] | None = None
        if record:
            self._folder = lambda: Path(record).expanduser()
        self._plan(origin=0)  # Phases that do not fit fail here, and not at the first step.
        if method.tracing:
            from pdp_lightning._channels.tracing import trace_forward

            self._roster.agree_on(trace_forward(model, example_input, method.tracing))

    def before_forward(self) -> None:
        """Put the effective weights into the model. With accumulation, once is enough."""
        if self._stepped:  # Or the mask would never move, and the model stay dense.
            raise _out_of_order("before_forward()", "the last step's after_step()")
        self._started()
        self._reshard()
        if self._roster.has_changed(self._optimizers):
            self._regroup()
        self._started().show_effective()
        self._roster.watch()
        self._training, self._converted = True, None

    def before_step(
        self, optimizer: Optimizer | None = None, *, scale: float | None = None
    ) -> None:
        """Turn the gradients into those of the stored weights, and put these into the model.

        Args:
            optimizer: The one that steps next, if there are several.
            scale: With a `GradScaler`, what the gradients are still multiplied by: its
                `get_scale()`, or 1 after `unscale_`. A step that overflows then counts for nothing.
        """
        if optimizer is None and len(self._optimizers) > 1:
            raise ValueError("There are several optimizers. Call before_step(optimizer) for each.")
        optimizer = unwrapped(optimizer or self._optimizers[0])
        if optimizer not in self._optimizers:
            raise ValueError(
                "This Pruner was made for another optimizer. Make a new one, and pass it this "
                "one's state_dict()."
            )
        if not self._training or optimizer in self._stepped:
            raise _out_of_order("before_step()", "before_forward() and the backward pass")
        self._stepped.append(optimizer)
        self._convert(optimizer, scale)

    def after_step(self) -> None:
        """Choose the new mask, and put the hard-pruned weights into the model."""
        if not self._stepped:
            raise _out_of_order("after_step()", "before_step() and the optimizer's step")
        engine = self._advance(self._started().position + 1)
        if engine.position == engine.clock.total:
            self.finish()
        elif self._keeper and self._keeper.is_due():
            self._keeper.save()

    def finish(self) -> None:
        """Leave the model hard-pruned, complete the flip record, and warn of a missed target.

        The last step calls this. Call it after an exception, or after loading an average.
        """
        engine = self._started()
        self._reshard()
        self._roster.stop_watching()
        if self._training:
            self._recover()
        deliver_model(self._model, capture(engine), engine.shards)
        if self._keeper:
            self._keeper.finish()
        warnings.warn_of_spared(self._roster)
        warnings.warn_if_off_target(engine)

    def metrics(self) -> dict[str, float]:
        """The `pruning/*` series. Flips are those since the last call."""
        return measure(self._started(), self._roster.inventory.size, by_layer=True)

    def masks(self) -> dict[str, Tensor]:
        """Each pruned weight's keep (True) or prune (False) decisions, by name."""
        return stored.copies(capture(self._started()), "keep")

    def stored_weights(self) -> dict[str, Tensor]:
        """The weights behind the mask, by name. Pruned entries have the values they return with."""
        return stored.copies(capture(self._started()), "weight")

    @property
    def total_flips(self) -> int:
        """How many keep/prune decisions have changed, over all steps so far."""
        engine = self._started()
        return int(engine.regrown.sum() + engine.dropped.sum())

    def state_dict(self) -> State:
        """Like a module's, it refers to live tensors. Under FSDP2 they are this rank's rows."""
        self._started()
        if self._keeper:
            self._keeper.save()
        return self._state()

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`, whose weights are put into the model."""
        engine = self._resume(state)
        engine.swapper.invalidate()
        engine.show_hard()

    def _set_up(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        method: Method,
        clock: Clock,
        replicated: bool,
    ) -> None:
        self._model, self._method, self._clock = model, method, clock
        self._adopt(optimizers)
        self._hyperparameters = method.hyperparameters()
        self._sharded = any(is_sharded(param) for param in model.parameters())
        self._reshard()
        self._roster = Roster(model, method, replicated or self._sharded)
        self._engine: Engine | None = None
        self._keeper: RecordKeeper | None = None
        self._training = False
        self._stepped: list[Optimizer] = []

    def _adopt(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(map(unwrapped, optimizers))
        check_optimizers(self._optimizers)

    def _started(self) -> Engine:
        """Pruning begins at first use, so that a saved state can be loaded before."""
        return self._engine or self._begin(origin=0)

    def _plan(self, origin: int) -> Plan:
        method = self._method
        return method.phases().plan(self._clock, origin) if method.targeted else Plan(0, 0, 0)

    def _begin(self, origin: int) -> Engine:
        self._keep_record(None)
        engine = self._build(self._clock, self._plan(origin), self._scope(members=()), origin)
        warnings.warn_of_adapters(engine, self._roster)
        return engine

    def _resume(self, state: State) -> Engine:
        self._method = stored.resumed_method(self._method, state)
        self._roster.restore(state)
        inventory = self._roster.inventory
        stored.check_hyperparameters(state, self._hyperparameters)
        stored.check_layers(state, inventory.candidates + inventory.followers)
        clock, plan = Clock(**state["clock"]), Plan(**state["plan"])
        warnings.compare_lengths(clock, self._clock, plan)
        if "edited" in state:
            self._model.load_state_dict(state["edited"], strict=False)
        self._keep_record(state.get("record"))
        self._training, self._stepped = False, []
        return self._build(clock, plan, self._scope(state["layers"]), state)

    def _keep_record(self, saved: State | None) -> None:
        if self._folder:
            self._keeper = RecordKeeper(self._folder, self._roster.inventory.candidates, saved)

    def _scope(self, members: Collection[str]) -> Scope:
        known_unfit = [layer.name for layer in self._roster.unfit]
        scope = self._roster.scope(self._optimizers, members)
        if self._engine or not self._prints_plan:
            warnings.warn_of_unfit(self._method, scope.unfit, known_unfit)
        return scope

    def _regroup(self) -> Engine:
        """Go on with the layers that should be in the run now."""
        old, roster = self._started(), self._roster
        old.show_hard()
        if self._keeper:
            self._keeper.update()
        state, survivors = capture(old), roster.survivors(old.storage.layers)
        scope = self._scope(survivors)
        members = {layer.name for layer in scope.layers + scope.followers}
        lost = [x for x in old.storage.layers if x.name not in survivors & members]
        for layer in lost:
            if layer.name in survivors:  # It should never have been masked.
                local(layer.param).copy_(state["layers"][layer.name]["tensors"]["weight"])
            elif layer.name in members:  # Another has taken its place, and starts afresh.
                del state["layers"][layer.name]
        warnings.warn_if_not_taken_over(state["layers"].keys() - survivors, roster)
        if lost and self._keeper:
            self._keeper.restart(roster.inventory.candidates)
        engine = self._build(old.clock, old.plan, scope, state)
        axes = {layer.name: layer.input_axis for layer in old.layers}
        turned = any(axes.get(x.name, x.input_axis) != x.input_axis for x in engine.layers)
        if (lost or turned) and engine.pruned.any():
            engine.choose_again()
        return engine

    def _build(self, clock: Clock, plan: Plan, scope: Scope, start: State | int) -> Engine:
        """Make an engine that goes on from a saved state, or begins at a position."""
        engine = Engine(self._method, scope, self._optimizers, clock, plan)
        if self._keeper:
            self._keeper.recorder.attach(engine)
        if isinstance(start, int):
            warnings.warn_if_pruned_before(engine)
            engine.begin(start)
        else:
            restore(engine, start)
            engine.swapper.absorb_edits(engine.storage.blocks)
        self._engine = engine
        if self._keeper:
            self._keeper.recorder.start()
        return engine

    def _convert(self, optimizer: Optimizer, scale: float | None) -> None:
        engine = self._started()
        self._roster.note_gradients()
        if scale is None or not has_overflowed(optimizer, engine.shards):
            self._converted = engine.backward(optimizer, scale or 1.0)

    def _advance(self, position: int) -> Engine:
        engine, roster = self._started(), self._roster
        self._reshard()
        engine.advance(position)
        self._training, self._stepped = False, []
        if roster.on_trial:
            engine = self._regroup() if roster.end_trial(engine.layers) else engine
            if not roster.on_trial:
                warnings.warn_if_mostly_dense(engine, roster)
        return engine

    def _recover(self) -> None:
        """After an exception inside a step."""
        self._training, self._stepped = False, []
        self._roster.stop_watching()
        self._reshard()
        self._started().recover()

    def _state(self) -> State:
        state = capture(self._started()) | {"roster": self._roster.state()}
        if self._hyperparameters:
            state["hyperparameters"] = self._hyperparameters
        if self._keeper:
            state["record"] = self._keeper.recorder.state()
        if self._roster.wiring:
            state["wiring"] = self._roster.wiring.state()
        return stored.stamped(state, self._method)

    @property
    def _prints_plan(self) -> bool:
        return False

    def _print_plan(self, dip: str) -> None:
        from pdp_lightning._core import tables  # A run that prints nothing needs no rich.

        roster = self._roster
        tables.print_plan(self._started(), roster.inventory, roster.idle | roster.unfit, dip)

    def _print_result(self, zeros: Array) -> None:
        from pdp_lightning._core import tables

        tables.print_result(self._started(), self._roster.inventory, zeros)

    def _reshard(self) -> None:
        if self._sharded:
            reshard(self._model)


def _out_of_order(call: str, missing: str) -> RuntimeError:
    return RuntimeError(
        f"{call} has to follow {missing}. The order is before_forward(), backward(), "
        "before_step(), optimizer.step(), after_step()."
    )
