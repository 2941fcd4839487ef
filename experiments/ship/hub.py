"""A Hugging Face model with its head and the files around it. No code of its own is run."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError

from pdp_lightning import load_pretrained
from pdp_lightning.experiments.errors import SetupError

_PREPROCESSORS = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}
_EMBEDDER_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def load_model(name: str) -> Any:
    config = _load(transformers.AutoConfig.from_pretrained, name)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        if config.architectures:
            raise SetupError(
                f"{name} is a {config.architectures[0]}, which this transformers does not have. "
                "Upgrade it, or load the model in Python and call pdp_lightning.compress."
            )
        kind = transformers.AutoModel
    options: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True}
    if kind is transformers.AutoModel:
        model, found = _load(kind.from_pretrained, name, **options)
    else:
        model, found = _load(load_pretrained, name, kind=kind, **options)
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise SetupError(f"{name} is no finished {kind.__name__}: it has no {missing[0]}.")
    return model


def load_preprocessor(name: str, model: Any) -> Any:
    if model.main_input_name not in _PREPROCESSORS:
        raise SetupError(
            f"{name} takes {model.main_input_name}, and this command reads only text and images. "
            "Make the batches in Python, and call pdp_lightning.compress."
        )
    return _load(getattr(transformers, _PREPROCESSORS[model.main_input_name]).from_pretrained, name)


def embedder_files(name: str) -> dict[str, Path]:
    """What sentence-transformers needs beside the model, by the paths that it expects."""
    if not (listing := _file(name, "modules.json")):
        return {}
    try:
        folders = [module["path"] for module in json.loads(listing.read_bytes()) if module["path"]]
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"The modules.json of {name} is damaged ({error!r}).") from error
    if strays := [x for x in folders if Path(x).is_absolute() or ".." in Path(x).parts]:
        raise SetupError(f"The modules.json of {name} names {strays[0]}, outside its folder.")
    paths = [*_EMBEDDER_FILES, *(f"{folder}/{x}" for folder in folders for x in _MODULE_FILES)]
    return {path: file for path in paths if (file := _file(name, path))}


def write_folder(folder: Path, parts: list[Any], files: dict[str, Path]) -> None:
    for part in parts:
        part.save_pretrained(folder)
    for path, file in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / path)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    were_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            transformers.logging.enable_progress_bar()


def _file(name: str, path: str) -> Path | None:
    if Path(name).is_dir():
        return file if (file := Path(name, path)).is_file() else None
    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(name, path))
    return None


def _load(load: Any, name: str, **options: Any) -> Any:
    try:
        return load(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise SetupError(
            f"{name} could not be loaded. Give the name of a model on the Hugging Face Hub, or its "
            "folder. It needs safetensors weights, a tokenizer or an image processor, and no code "
            f"of its own. The cause: {' '.join(str(error).split())}"
        ) from error
