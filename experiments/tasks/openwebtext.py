"""A pretrained GPT-2, trained further on OpenWebText (Gokaslan and Cohen, 2019)."""

from __future__ import annotations

import hashlib
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer

from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.task import Task
from pdp_lightning.experiments.tasks.data import Source, Splits, cache_dir, pretrained
from pdp_lightning.experiments.tasks.modules import Optimization, language_model
from pdp_lightning.experiments.tasks.windows import Windows

SOURCE = Source(
    "OpenWebText",
    "openwebtext",
    ["urlsf_subset*_data.xz"],
    "https://skylion007.github.io/OpenWebTextCorpus/",
)


def openwebtext(
    seed: int,
    data_dir: Path | None = None,
    model: str = "openai-community/gpt2",
    epochs: int = 1,
    batch_size: int = 64,
    lr: float = 3e-4,
    weight_decay: float = 0.1,
    context: int = 1024,
    held_out: int = 4_000_000,
) -> Task:
    archives = sorted(SOURCE.locate(data_dir).glob(SOURCE.files[0]))
    tokens = _tokens(archives, model)
    if not context < held_out < len(tokens) / 3:
        raise SetupError(
            f"held_out={held_out} tokens for each of validation and test does not suit a corpus of "
            f"{len(tokens):,} and a context of {context}. Change it, or add archives."
        )
    train, val, test = (
        Windows(part, context) for part in np.split(tokens, [-2 * held_out, -held_out])
    )
    network = pretrained(AutoModelForCausalLM, model, use_cache=False)
    return Task(
        language_model(network, Optimization("adamw", lr, weight_decay, rise=0.02)),
        Splits(train, val, test, batch_size, seed),
        metric="val/perplexity",
        mode="min",
        trainer={"max_epochs": epochs, "gradient_clip_val": 1.0},
    )


def _tokens(archives: list[Path], model: str) -> Any:
    """The corpus as one stream. It is tokenized once, into the user's cache folder."""
    tokenizer = pretrained(AutoTokenizer, model)
    dtype = np.min_scalar_type(len(tokenizer))
    identity = repr([model, [(path.name, path.stat().st_size) for path in archives]])
    path = cache_dir() / f"openwebtext-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.bin"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with (partial := path.with_suffix(".partial")).open("wb") as file:
                for archive in archives:
                    for ids in tokenizer(list(_documents(archive)), verbose=False)["input_ids"]:
                        file.write(np.array([*ids, tokenizer.eos_token_id], dtype).tobytes())
            partial.replace(path)
    return np.memmap(path, dtype, mode="r")


def _documents(path: Path) -> Iterator[str]:
    with SOURCE.reading(path), tarfile.open(path, "r:xz") as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield file.read().decode(errors="replace")
