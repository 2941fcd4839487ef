"""A compressed model beside the simpler ways to a smaller one, on inputs that it has not seen."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from logging import ERROR
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from pdp_lightning.experiments.console import quiet_logger
from pdp_lightning.experiments.results.tables import Table
from pdp_lightning.experiments.ship.inputs import Batch
from pdp_lightning.export import as_int8, as_onnx, least_seconds, onnx_runner, tensors_in

_SECONDS_OF_TIMING = 5


class Form(NamedTuple):
    run: Callable[[Batch], Any]
    size: int

    @classmethod
    def in_torch(cls, model: Any) -> Form:
        def run(batch: Batch) -> Tensor:
            output = next(tensors_in(_outputs(model, batch)))
            if output.is_cuda:  # Or the clock would stop before the work is done.
                torch.cuda.synchronize(output.device)
            return output

        return cls(run, sum(param.nbytes for param in model.parameters()))

    @classmethod
    def in_bfloat16(cls, model: Any) -> Form:
        return cls.in_torch(copy.deepcopy(model).bfloat16())

    @classmethod
    def in_onnx(cls, content: bytes) -> Form:
        return cls(onnx_runner(content), len(content))


def int8_file(model: Any, example: Batch) -> bytes:
    twin = copy.deepcopy(model).cpu().float()
    for config in (x.config for x in twin.modules() if hasattr(x, "config")):
        config.use_cache = False
    named = inspect.signature(twin.forward).parameters  # A tokenizer may give more.
    example = {name: x for name, x in example.items() if name in named}
    # The exporter and the quantizer have much advice that does not concern this model.
    with quiet_logger("torch.onnx", ERROR), quiet_logger("", ERROR), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return as_int8(as_onnx(twin, example), example, with_tables=True)


@torch.no_grad()
def compare(dense: Any, forms: Mapping[str, Form], batches: Sequence[Batch]) -> Table:
    """The first of `forms` is the dense model."""
    has_logits = next(iter(_outputs(dense, batches[0]))).endswith("logits")
    rows = {
        name: torch.cat([_rows(form.run(batch), batch, has_logits) for batch in batches])
        for name, form in forms.items()
    }
    wanted = next(iter(rows.values()))
    typical = sorted(batches, key=lambda batch: sum(map(Tensor.numel, batch.values())))
    calls = [partial(form.run, typical[len(typical) // 2]) for form in forms.values()]
    seconds = least_seconds(calls, _SECONDS_OF_TIMING)
    title, agreement = _AGREEMENT[has_logits, wanted.ndim > 1]
    cells = [
        [
            name,
            agreement(rows[name], wanted),
            f"{form.size / 1e6:,.1f}",
            f"{seconds[0] / taken:.2f}",
        ]
        for (name, form), taken in zip(forms.items(), seconds, strict=True)
    ]
    return Table(["model", title, "MB", "speed-up"], [cells])


def _outputs(model: Any, batch: Batch) -> Any:
    dtypes = {name: model.dtype if x.is_floating_point() else x.dtype for name, x in batch.items()}
    return model(**{name: x.to(model.device, dtypes[name]) for name, x in batch.items()})


def _rows(outputs: Any, batch: Batch, has_logits: bool) -> Tensor:
    """An answer for each real token or input, its one score, or its mean features."""
    found = next(tensors_in(outputs)).float().cpu()
    mask = batch.get("decoder_attention_mask", batch.get("attention_mask"))
    has_padding = mask is not None and found.ndim == 3 and found.shape[:2] == mask.shape
    real = mask.bool() if mask is not None and has_padding else torch.ones(found.shape[:2]).bool()
    if not has_logits:
        return (found * real[..., None]).sum(1) if found.ndim == 3 else found.flatten(1)
    if found.shape[-1] == 1:
        return found.reshape(-1, 1)
    return found.argmax(-1)[real] if found.ndim == 3 else found.argmax(1).flatten()


def _correlation(ours: Tensor, theirs: Tensor) -> str:
    return f"{torch.cat([ours, theirs], 1).T.corrcoef()[0, 1]:.3f}"


_AGREEMENT: dict[tuple[bool, bool], tuple[str, Callable[[Tensor, Tensor], str]]] = {
    (True, False): ("same answer", lambda x, y: f"{(x == y).float().mean():.1%}"),
    (True, True): ("correlation", _correlation),
    (False, True): ("cosine", lambda x, y: f"{cosine_similarity(x, y).mean():.3f}"),
}
