"""Batches for a Hugging Face model, from the user's texts or images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.ship.images import image_files, read_image
from pdp_lightning.experiments.ship.texts import Row, is_table, read_rows, read_text

Batch = dict[str, Tensor]
Item = TypeVar("Item")

LEAST_BATCHES, MOST_HELD_BACK, MOST_IMAGES = 9, 8, 2048
_CHARACTERS_PER_TOKEN = 16  # Several times what any language needs.


class Data(NamedTuple):
    path: Path
    columns: Sequence[str] | None
    batch_size: int | None
    length: int
    """In tokens."""
    most: int
    """Of batches to learn from."""


def read_batches(data: Data, model: Any, preprocessor: Any) -> tuple[list[Batch], list[Batch]]:
    """Those to learn from, and some others that are held back."""
    length = min(data.length, getattr(model.config, "max_position_embeddings", data.length))
    data = data._replace(length=length, most=max(data.most + MOST_HELD_BACK, LEAST_BATCHES))
    if model.main_input_name == "pixel_values":
        batches = _images(data, preprocessor)
    else:
        batches = _texts(data, model, preprocessor)
        _check_known(batches, preprocessor, data.path)
    if model.config.is_encoder_decoder and model.can_generate():
        for batch in batches:  # The decoder reads what the model itself would write.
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


def as_seen(batch: Batch, preprocessor: Any) -> str:
    """The first input."""
    if "input_ids" not in batch:
        return f"an image of {' by '.join(map(str, batch['pixel_values'].shape[-2:]))} pixels"
    tokens = batch["input_ids"][0]
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))[0].bool()
    return repr(preprocessor.decode(tokens[real]))


def _texts(data: Data, model: Any, tokenizer: Any) -> list[Batch]:
    continues_text = model.can_generate() and not model.config.is_encoder_decoder
    if continues_text:
        data = data._replace(batch_size=data.batch_size or max(1, 512 // data.length))
        if not (is_table(data.path) or data.columns):
            return _prose(read_text(data.path), data, tokenizer)
    rows = read_rows(data.path, data.columns)
    if any(isinstance(cell, list) for row in rows for cell in row):
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return _padded(_chats(rows, tokenizer, data.path), data, tokenizer, is_marked=True)
    if continues_text:
        return _prose("\n\n".join("\n".join(row) for row in rows), data, tokenizer)
    if model.base_model is model:  # An embedder reads the two texts of a pair apart.
        rows = [(text,) for row in rows for text in row]
    return _padded(rows, data, tokenizer, is_marked=False)


def _chats(rows: Sequence[Row], tokenizer: Any, file: Path) -> list[Row]:
    def has_form(message: object) -> bool:
        return isinstance(message, dict) and {"role", "content"} <= message.keys()

    if not all(len(row) == 1 and all(map(has_form, row[0])) for row in rows):
        raise SetupError(f"{file} has lists that are no messages with a role and a content.")
    if not tokenizer.chat_template:
        raise SetupError(f"{file} holds chat messages, and the model has no template for them.")
    # A table gives every message the fields of all the others.
    chats = ([{n: x for n, x in turn.items() if x is not None} for turn in row[0]] for row in rows)
    return [(tokenizer.apply_chat_template(chat, tokenize=False),) for chat in chats]


def _padded(rows: Sequence[Row], data: Data, tokenizer: Any, is_marked: bool) -> list[Batch]:
    """Texts of similar lengths share a batch, so that little work goes into padding."""
    size, characters = data.batch_size or 32, _CHARACTERS_PER_TOKEN * data.length
    distinct = dict.fromkeys(tuple(text[:characters] for text in row) for row in rows)
    drawn = sorted(_shuffled(list(distinct))[: data.most * size], key=lambda x: sum(map(len, x)))
    groups = _grouped(drawn, size, data.path, "different texts")
    if tokenizer.pad_token is None:
        raise SetupError("The tokenizer has no padding token. Save it with one, and try again.")
    options = {"padding": True, "truncation": True, "max_length": data.length}
    options |= {"add_special_tokens": not is_marked}
    columns = (map(list, zip(*group, strict=True)) for group in groups)
    return [dict(tokenizer(*texts, **options, return_tensors="pt")) for texts in columns]


def _prose(text: str, data: Data, tokenizer: Any) -> list[Batch]:
    """From all over the text. Each span has the start token, if the model gets one."""
    size, piece = data.batch_size or 1, _CHARACTERS_PER_TOKEN * data.length
    places = sorted(_shuffled(range(0, len(text), piece))[: data.most * size])
    drawn = "".join(text[place : place + piece] for place in places)
    tokens = tokenizer(drawn, add_special_tokens=False, verbose=False).input_ids
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    length = data.length - len(start)
    spans = [start + tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
    unit = f"spans of {data.length} tokens"
    groups = _grouped(_shuffled(spans)[: data.most * size], size, data.path, unit)
    return [{"input_ids": torch.tensor(group)} for group in groups]


def _images(data: Data, processor: Any) -> list[Batch]:
    size = data.batch_size or 16
    limit = max(min(data.most * size, MOST_IMAGES), LEAST_BATCHES * size)
    groups = _grouped(_shuffled(image_files(data.path))[:limit], size, data.path, "images")
    return [dict(processor(list(map(read_image, x)), return_tensors="pt")) for x in groups]


def _check_known(batches: Sequence[Batch], tokenizer: Any, file: Path) -> None:
    tokens = torch.cat([batch["input_ids"].flatten() for batch in batches])
    ordinary = int((~torch.isin(tokens, torch.tensor(tokenizer.all_special_ids))).sum())
    has_mark = tokenizer.unk_token_id not in (None, tokenizer.pad_token_id)
    if has_mark and (unknown := int((tokens == tokenizer.unk_token_id).sum())) > ordinary:
        raise SetupError(
            f"{unknown / (unknown + ordinary):.0%} of the tokens in {file} are unknown to the "
            f"model, which would see {as_seen(batches[0], tokenizer)}. Give text in its language."
        )


def _grouped(items: list[Item], size: int, source: Path, unit: str) -> list[list[Item]]:
    if len(items) < LEAST_BATCHES * size:
        raise SetupError(
            f"{source} has {len(items):,} {unit}, and {LEAST_BATCHES * size:,} are the least that "
            "can do. Give more inputs that are like those in real use: some thousands are best."
        )
    return _shuffled([items[start : start + size] for start in range(0, len(items), size)])


def _shuffled(items: Sequence[Item]) -> list[Item]:
    return Random(0).sample(items, len(items))
