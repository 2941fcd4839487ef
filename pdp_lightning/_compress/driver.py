"""`compress`: each stage is pruned at one stroke if it can be, and learns from the teacher."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import cycle, dropwhile, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import rich
import torch
from rich.progress import Progress
from torch import Tensor, nn

from pdp_lightning._channels.dry_run import copy_of, raise_if_out_of_memory
from pdp_lightning._channels.outputs import tensors_in
from pdp_lightning._channels.timing import measure_speedup
from pdp_lightning._compress import losses, models
from pdp_lightning._compress.admm import ADMM
from pdp_lightning._compress.blocks import Call, Feed, find_blocks
from pdp_lightning._compress.norms import has_batch_norm, refresh_statistics
from pdp_lightning._compress.one_shot import OneShot, prune_at_once
from pdp_lightning._compress.saliency import measure_saliency, start_sensitivity, uses_saliency
from pdp_lightning._compress.sparsegpt import SparseGPT
from pdp_lightning._compress.stages import OUTSIDE, Stage, plan_stages
from pdp_lightning._compress.training import Bookmark, make_optimizer, train
from pdp_lightning._core.host import Host
from pdp_lightning._core.roster import listed
from pdp_lightning._core.run import Run
from pdp_lightning._export.shrink import shrink
from pdp_lightning._methods.method import Method, check_method
from pdp_lightning._methods.pdp import PDP
from pdp_lightning._methods.schedule import Clock
from pdp_lightning._patterns.spec import Channel
from pdp_lightning._warn import warn
from pdp_lightning._weights.adapters import without_adapters
from pdp_lightning.checks import check_positive, check_steps

Model = TypeVar("Model", bound=nn.Module)

BLOCK_STEPS, MODEL_STEPS = 128, 512
# Times a layer's root mean square, and times the share that is pruned to the power of 1.5. The
# weights that go have about that share of a layer's norm, which is how far the others must move.
_RELATIVE_LR = 0.05
_BATCH_NORM_LR = 0.25  # With its statistics fixed, it passes every change of scale on.
# Channels gain more from the steps in their final shape than from a slow choice.
_BRIEF = {"ramp": 0.05, "anneal": 0.1}
_PROBES = 32
_PRUNED_BEFORE = 0.05  # Fewer zeros than this in a model are taken for chance.
_LEAST_HALF = 2**-24


def compress(
    model: Model,
    batches: Iterable[Any],
    method: Method | OneShot,
    *,
    steps: int | None = None,
    lr: float | None = None,
    record: str | Path | None = None,
    resume: str | Path | None = None,
    progress: bool = True,
) -> Model:
    """A pruned copy of a finished `model`, trained to give its outputs. It needs no labels.

    Args:
        batches: Arguments of `forward`: tensors, or tuples or dicts of several.
        method: Such as `PDP(0.7)`, `PDP(pattern="2:4")` or `PDP(speedup=2)`.
        steps: For each block, or for the whole model if it is pruned at once.
        lr: Adam's. By default it follows each layer's scale, and how much is pruned.
        record: A folder for the flip records, which `pdp report` reads.
        resume: A folder in which the progress is saved. The same call goes on from there.
        progress: Show a progress bar, and what was pruned.
    """
    if not isinstance(method, OneShot):
        check_method(method)
    check_steps("steps", steps)
    if lr is not None:
        check_positive("lr", lr, 0.001)
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError("batches must hold several batches. Give [batch], or inputs.split(32).")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        student = copy_of(model, {})
        had_adapters = stack.enter_context(without_adapters(student, bool(method.tracing)))
        teacher = copy_of(student, {}) if had_adapters else models.sharing_weights(model)
        for own in (student, teacher):
            stack.enter_context(models.repeatable(own))
        job = _Job(student, teacher, iter(batches), method, steps, lr, record, resume)
        job.run(stack.enter_context(Progress(disable=not progress, transient=True)))
    if isinstance(method.unit, Channel):
        args, kwargs = job.batches[0].arguments(student)
        student = shrink(student, kwargs or args)
    if progress:
        rich.get_console().print(job.summary(student), markup=False, highlight=False)
    elif unfit := {x: why for x, why in job.dense.items() if why != OUTSIDE}:
        warn(f'pattern="{method.pattern}" leaves dense: {listed(unfit)}.')
    return student


def _start_sparse(
    method: Method, module: nn.Module, inputs: list[tuple[Call, losses.Padding]], stage: Stage
) -> None:
    start: OneShot = ADMM(0)
    if method.unit or method.keep_zeros:  # SparseGPT's mask, held, is the usual baseline.
        start = SparseGPT(None if method.unit else 0, pattern=method.pattern)
    prune_at_once(start.resolved(), module, inputs, stage.zeros)
    for layer in () if method.keep_zeros else stage.layers:
        # A weight that returns, but gets no gradient, would be one zero too many.
        layer.param.data.masked_fill_(layer.param == 0, _LEAST_HALF)


def _for_channels(method: Method) -> Method:
    is_ours = isinstance(method, PDP) and not method.tau
    defaults = _BRIEF | ({"score": "sensitivity"} if is_ours else {})
    method = method.replaced(**{n: x for n, x in defaults.items() if n in method.left_out})
    # The error's own gradients would only blur the saliency that the run starts with.
    return method.replaced(observes=lambda *_: False) if uses_saliency(method) else method


class _Job:
    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        batches: Iterator[Any],
        method: Method | OneShot,
        steps: int | None,
        lr: float | None,
        record: str | Path | None,
        resume: str | Path | None,
    ) -> None:
        self._student, self._teacher, self._method = student, teacher, method
        self._lr, self._record, self._resume = lr, record, resume
        if not (first := [Call.of(batch) for batch in islice(batches, 1)]):
            raise ValueError("batches is empty. Give some inputs that are like those in real use.")
        try:
            self._blocks = find_blocks(teacher, first[0])
        except Exception as error:
            raise_if_out_of_memory(error)
            raise ValueError(
                f"The model cannot run on the first batch: {type(error).__name__}: {error}. A "
                "batch is the argument of forward, or a tuple or a dict of several, without labels."
            ) from error
        self._stages, self.dense = plan_stages(student, self._blocks, method.resolved())
        self._is_whole = not self._stages[0].block.path
        self._steps = steps or (MODEL_STEPS if self._is_whole else BLOCK_STEPS)
        self.batches = first + [Call.of(batch) for batch in islice(batches, self._steps - 1)]
        self._paddings = [losses.Padding(teacher, batch) for batch in self.batches]
        self._ours, self._theirs = Feed(student, self.batches), Feed(teacher, self.batches)

    def run(self, progress: Progress) -> None:
        task = progress.add_task("", total=len(self._stages) * self._steps)
        for number, stage in enumerate(self._stages):
            title = f"Block {number + 1} of {len(self._stages)}" if stage.block.path else "Model"
            progress.update(task, description=title, completed=number * self._steps)
            self._ours.move_to(stage.block)
            if isinstance(self._method, Method):
                self._theirs.move_to(stage.block)
            module = self._student.get_submodule(stage.block.path)
            name = self._resume and f"{self._fingerprint}-{number}.pt"
            bookmark = Bookmark(Path(self._resume or "", name) if name else None, module)
            with models.in_single_precision(module):
                for error in self._prune(stage, module, bookmark) if stage.layers else ():
                    progress.update(task, advance=1, description=f"{title}, error {error:.2%}")

    def _prune(self, stage: Stage, module: nn.Module, bookmark: Bookmark) -> Iterator[float]:
        if (saved := bookmark.load()) and "pruning" not in saved:
            return
        pairs = zip(self._ours.calls, self._paddings, strict=True)
        inputs = [(call, padding) for call, padding in pairs if call]
        if not isinstance(self._method, OneShot):
            yield from self._learn(stage, module, inputs, bookmark, saved)
        elif unseen := prune_at_once(self._method.resolved(), module, inputs, stage.zeros):
            found = listed(dict.fromkeys(unseen, "its inputs cannot be seen"))
            warn(f"{self._method.name} pruned by magnitude: {found}.")
        refresh_statistics(module, (call for call, _ in inputs))
        bookmark.save()

    def _learn(
        self,
        stage: Stage,
        module: nn.Module,
        inputs: list[tuple[Call, losses.Padding]],
        bookmark: Bookmark,
        saved: dict[str, Any],
    ) -> Iterator[float]:
        method = stage.method(self._method)
        pruned = 1 - method.budget if method.budget else self._method.resolved().sparsity or 0.5
        relative_lr = _RELATIVE_LR * pruned**1.5 * (_BATCH_NORM_LR if has_batch_norm(module) else 1)
        optimizer = make_optimizer(module, stage.layers, self._lr, relative_lr)
        if (method.warmup, method.ramp) == (None, None) and self._can_start_at_once(stage):
            method = method.replaced(ramp=0)
            if not saved:
                _start_sparse(method, module, inputs, stage)
        elif isinstance(method.unit, Channel):
            method = _for_channels(method)
        method = method.replaced(warmup=method.warmup or 0)  # The model is trained already.
        folder = partial(str, self._record) if self._record else None
        host = Host(Clock(None, None, self._steps), False, folder=folder)
        run = Run(self._student, [optimizer], method, host)
        args, kwargs = self.batches[0].arguments(self._student)
        run.rehearsal.example = kwargs or args
        if saved:
            optimizer.load_state_dict(saved["optimizer"])
            run.load_state_dict(saved["pruning"])
        else:
            run.trace()
            self._begin(run)
        if run.keeper:
            run.keeper.name = partial(str, stage.block.path)
        pairs = enumerate(zip(self._ours.calls, self._theirs.calls, strict=True))
        usable = [number for number, calls in pairs if all(calls)]
        loss = partial(self._error, stage.block.path, usable, run)
        yield from train(run, loss, len(usable), self._steps, bookmark)
        module.requires_grad_(False)

    def _begin(self, run: Run) -> None:
        ties = run.roster.wiring.ties if run.roster.wiring else []
        if not (ties and uses_saliency(run.method)):
            return run.begin()
        models, blocks = (self._student, self._teacher), [block.path for block in self._blocks]
        noise = torch.Generator().manual_seed(0)
        pairs = zip(self.batches, self._paddings, strict=True)
        probes = (partial(losses.model_error, *models, blocks, *own, noise) for own in cycle(pairs))
        saliency = measure_saliency(self._student, ties, islice(probes, _PROBES))
        run.begin()
        start_sensitivity(run.engine.storage, ties, saliency)

    def _can_start_at_once(self, stage: Stage) -> bool:
        """One stroke would move the zeros of a model that is pruned already."""
        zeros = sum(int((layer.param == 0).sum()) for layer in stage.layers)
        is_pruned = zeros > _PRUNED_BEFORE * sum(layer.size for layer in stage.layers)
        return bool(stage.zeros) and not (is_pruned and self._method.keep_zeros)

    def _compared_blocks(self, run: Run) -> list[str]:
        """A block that is followed by deleted ones has to give what the last of those gave."""
        deleted = {level.path for level in run.switched_off}
        paths = list(dropwhile(lambda x: x in deleted, (block.path for block in self._blocks)))
        return [path for path, after in pairwise([*paths, ""]) if after not in deleted]

    def _error(self, path: str, usable: list[int], run: Run, number: int) -> Tensor:
        call, padding = self._ours.calls[usable[number]], self._paddings[usable[number]]
        assert call
        if self._is_whole:
            blocks = self._compared_blocks(run)
            return losses.model_error(self._student, self._teacher, blocks, call, padding)
        # It gets the pruned model's inputs, and so learns to mend the errors before it.
        found = call.on(self._student.get_submodule(path))
        return losses.error(found, self._theirs.outputs()[usable[number]], padding, path)

    @cached_property
    def _fingerprint(self) -> str:
        """Of all that the result depends on, so that no other job takes up this one's progress."""
        digest = hashlib.sha256(repr((self._method.describe(), self._steps, self._lr)).encode())
        for tensor in tensors_in([self._teacher.state_dict(), *(x.leaves for x in self.batches)]):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def summary(self, result: nn.Module) -> str:
        if result is not self._student:
            left, had = (sum(p.numel() for p in x.parameters()) for x in (result, self._teacher))
            line = f"{self._method.name} left {left:,} of {had:,} parameters ({left / had:.2%})."
            args, kwargs = self.batches[0].arguments(result)
            found = measure_speedup(self._teacher, result, kwargs or args)
            return f"{line} On the first batch, the model is {found:.2f} times as fast."
        layers = [layer for stage in self._stages for layer in stage.layers]
        zeros, size = sum(int((x.param == 0).sum()) for x in layers), sum(x.size for x in layers)
        line = f"{self._method.name} pruned {zeros:,} of {size:,} weights ({zeros / size:.2%})."
        return line + f" Left dense: {listed(self.dense)}." * bool(self.dense)
