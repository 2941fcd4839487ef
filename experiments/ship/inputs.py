"""Batches for a Hugging Face model, from a text file or a folder of images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import median_low
from typing import Any, TypeVar

import torch
from torch import Tensor

from pdp_lightning.experiments.errors import SetupError

Batch = dict[str, Tensor]
Item = TypeVar("Item")

LEAST_BATCHES, MOST_HELD_BACK, MOST_IMAGES = 9, 8, 2048
_CHARACTERS_PER_TOKEN = 16  # Several times what any language needs.
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def read_batches(
    data: Path, model: Any, preprocessor: Any, size: int | None, length: int, most: int
) -> tuple[list[Batch], list[Batch]]:
    """At most `most` to learn from, and some others that are held back."""
    most = max(most + MOST_HELD_BACK, LEAST_BATCHES)
    if model.main_input_name == "pixel_values":
        batches = _images(data, preprocessor, size or 16, most)
    else:
        length = min(length, getattr(model.config, "max_position_embeddings", length))
        if model.can_generate() and not model.config.is_encoder_decoder:
            batches = _prose(data, preprocessor, size or max(1, 512 // length), length, most)
        else:
            batches = _lines(data, preprocessor, size or 32, length, most)
    if model.config.is_encoder_decoder:  # The decoder reads what the model itself would write.
        for batch in batches:
            inputs = {name: x.to(model.device) for name, x in batch.items()}
            written = model.generate(**inputs, max_new_tokens=32, do_sample=False, num_beams=1)
            real = (written != model.generation_config.pad_token_id).long()
            real[:, 0] = 1
            batch |= {"decoder_input_ids": written.cpu(), "decoder_attention_mask": real.cpu()}
    held = min(MOST_HELD_BACK, len(batches) // LEAST_BATCHES)
    # A budget is counted and timed on the first batch, so that is one of the usual size.
    sizes = [batch[model.main_input_name].numel() for batch in batches[held:]]
    usual = batches.pop(held + sizes.index(median_low(sizes)))
    return [usual, *batches[held:]], batches[:held]


def _lines(file: Path, tokenizer: Any, size: int, length: int, most: int) -> list[Batch]:
    """Texts of similar lengths share a batch, so that little work goes into padding."""
    lines = (line.strip()[: _CHARACTERS_PER_TOKEN * length] for line in _text(file).split("\n"))
    texts = _shuffled(list(dict.fromkeys(filter(None, lines))))[: most * size]
    groups = _grouped(sorted(texts, key=len), size, file, "different lines")
    if tokenizer.pad_token is None:
        raise SetupError("The tokenizer has no padding token. Save it with one, and try again.")
    options = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    return [dict(tokenizer(group, **options)) for group in groups]


def _prose(file: Path, tokenizer: Any, size: int, length: int, most: int) -> list[Batch]:
    text = _text(file)[: _CHARACTERS_PER_TOKEN * length * size * most]
    tokens = tokenizer(text, verbose=False).input_ids
    windows = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
    groups = _grouped(_shuffled(windows)[: most * size], size, file, f"spans of {length} tokens")
    return [{"input_ids": torch.tensor(group)} for group in groups]


def _images(folder: Path, processor: Any, size: int, most: int) -> list[Batch]:
    from PIL import Image, ImageOps

    def read(file: Path) -> Any:
        try:
            with Image.open(file) as image:
                return (ImageOps.exif_transpose(image) or image).convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise SetupError(f"{file} cannot be read ({error}). Remove it.") from error

    if not folder.is_dir():
        raise SetupError(f"The model takes images, and {folder} is no folder.")
    files = [x for x in sorted(folder.rglob("[!.]*")) if x.suffix.lower() in _IMAGES]
    limit = max(min(most * size, MOST_IMAGES), LEAST_BATCHES * size)
    groups = _grouped(_shuffled(files)[:limit], size, folder, "images")
    return [dict(processor(list(map(read, group)), return_tensors="pt")) for group in groups]


def _text(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"The model takes text, and {file} cannot be read: {error}") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SetupError(f"{file} is not text in UTF-8. Save it in that encoding.")
    return text


def _grouped(items: list[Item], size: int, source: Path, unit: str) -> list[list[Item]]:
    if len(items) < LEAST_BATCHES * size:
        raise SetupError(
            f"{source} has {len(items):,} {unit}, and {LEAST_BATCHES * size:,} are the least that "
            "can do. Give more inputs that are like those in real use: some thousands are best."
        )
    return _shuffled([items[start : start + size] for start in range(0, len(items), size)])


def _shuffled(items: Sequence[Item]) -> list[Item]:
    return Random(0).sample(items, len(items))
