"""`compress` on pretrained models: `python -m ... FILE DATA [MODEL...]`. It can be restarted."""

from __future__ import annotations

import csv
import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.stats import spearmanr
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from pdp_lightning import PDP, compress, count_macs
from pdp_lightning.baselines import Magnitude, SparseGPT, Wanda
from pdp_lightning.experiments.studies.finished_cnn import by_torch_pruning, enlarged, fine_tuned
from pdp_lightning.experiments.tasks.data import pretrained
from pdp_lightning.experiments.tasks.fashion import SOURCE, read_split
from pdp_lightning.export import least_seconds
from pdp_lightning.files import write_atomically

Figures = dict[str, float]


class Case(NamedTuple):
    model: Any
    batches: Sequence[Any]
    ways: dict[str, Any]
    score: Callable[[Any], Figures]


def distilgpt2(data: Path) -> Case:
    name = "distilbert/distilgpt2"
    given, test = (_windows(name, data / f"wikitext-2/{x}.txt", 128) for x in ("valid", "test"))
    model, score = pretrained(AutoModelForCausalLM, name), partial(_perplexity, test[:48].split(4))
    return Case(model, given[:256].split(4), _rivals(sparsity=0.7), score)


def gpt2(data: Path) -> Case:
    name = "openai-community/gpt2"
    given, test = (
        _windows(name, data / x, 1024) for x in ("c4/sample.txt", "wikitext-2-raw/test.txt")
    )
    # The same function as the model's own, in one kernel.
    model = pretrained(AutoModelForCausalLM, name, activation_function="gelu_pytorch_tanh")
    score = partial(_perplexity, test[:70].split(1))  # A quarter: all take half an hour a row.
    return Case(model, given[:128].split(1), _rivals(pattern="2:4"), score)


def minilm(data: Path) -> Case:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = pretrained(AutoModel, name, add_pooling_layer=False)
    tokenizer = pretrained(AutoTokenizer, name)
    train, test = (
        list(csv.reader((data / f"stsb/{x}.csv").read_text("utf-8").splitlines()))
        for x in ("train", "test")
    )

    def batches(texts: list[str]) -> list[Any]:
        parts = (texts[start : start + 32] for start in range(0, len(texts), 32))
        return [tokenizer(part, padding=True, return_tensors="pt") for part in parts]

    @torch.no_grad()
    def embeddings(own: Any) -> Tensor:
        sums = [(own(**x)[0] * x["attention_mask"][..., None]).sum(1) for x in pairs]
        return normalize(torch.cat(sums)[order.argsort()]).view(len(test), 2, -1)

    def score(own: Any) -> Figures:
        found = embeddings(own)
        spearman = spearmanr(found.prod(1).sum(1), [float(row[2]) for row in test]).statistic
        with torch.no_grad():
            seconds = least_seconds([partial(x, **pairs[len(pairs) // 2]) for x in (model, own)], 5)
        cosine = (found * wanted).sum(2).mean().item()
        return {"Spearman": 100 * spearman, "cosine": cosine, "speed-up": seconds[0] / seconds[1]}

    texts = [text for row in test for text in row[:2]]
    order = torch.tensor(list(map(len, texts))).argsort(stable=True)
    pairs = batches([texts[n] for n in order])
    wanted = embeddings(model)
    given = batches(sorted({x for row in train for x in row[:2]}, key=lambda x: (len(x), x)))
    goal: dict[str, Any] = {"macs": 0.45, "pattern": "channel", "round_to": 16}
    ways = {"PDP": PDP(**goal), "PDP, uneven layers": PDP(**goal, allocation="global")}
    return Case(model, [given[n] for n in _shuffled(len(given))], ways, score)


def resnet18(data: Path) -> Case:
    images, labels = read_split(SOURCE.locate(data), "train")
    test, answers = (own[:2000] for own in read_split(SOURCE.locate(data), "t10k"))
    model = fine_tuned(list(zip(images[:6400].split(32), labels[:6400].split(32), strict=True)))
    batches = list(map(enlarged, images[6400:14592].split(16)))

    @torch.no_grad()
    def classes(own: Any) -> Tensor:
        return torch.cat([own(enlarged(part)).logits.argmax(1) for part in test.split(100)])

    def score(own: Any) -> Figures:
        found, macs = classes(own), [count_macs(x, batches[0]) for x in (model, own)]
        return {
            "accuracy %": 100 * (found == answers).double().mean().item(),
            "agrees with dense %": 100 * (found == wanted).double().mean().item(),
            "operations %": 100 * macs[1] / macs[0],
        }

    wanted, rival = classes(model), by_torch_pruning(model, batches[0], 0.5)
    ways = {"Torch-Pruning's magnitude": rival, "PDP": PDP(macs=0.5, pattern="channel")}
    return Case(model, batches, ways, score)


def _rivals(**goal: Any) -> dict[str, Any]:
    return {
        "Wanda": Wanda(**goal),
        "SparseGPT": SparseGPT(**goal),
        "SparseGPT's mask, held and retrained": Magnitude(**goal, keep_zeros=True),
        "PDP": PDP(**goal),
    }


def _windows(name: str, file: Path, length: int) -> Tensor:
    tokens = pretrained(AutoTokenizer, name)(file.read_text("utf-8"), verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    return rows[_shuffled(len(rows))]


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _perplexity(batches: Sequence[Tensor], model: Any) -> Figures:
    losses = [model(tokens, labels=tokens).loss for tokens in batches]
    return {"perplexity": torch.stack(losses).mean().exp().item()}


CASES: dict[str, Callable[[Path], Case]] = {
    x.__name__: x for x in (gpt2, distilgpt2, minilm, resnet18)
}


def main(file: Path, data: Path, names: Sequence[str]) -> None:
    found = json.loads(file.read_text("utf-8")) if file.exists() else {}
    for name in names or CASES:
        case, rows = CASES[name](data), found.setdefault(name, {})
        for way, method in ({"dense": None} | case.ways).items():
            if way not in rows:
                start = time.process_time()
                small = compress(case.model, case.batches, method) if method else case.model
                seconds = time.process_time() - start
                rows[way] = {"scores": case.score(small), "cpu_seconds": round(seconds)}
                write_atomically(file, json.dumps(found, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
