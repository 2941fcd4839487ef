"""What all of the project's file formats share: whole files, versions, and no lost file."""

from __future__ import annotations

import os
from collections.abc import Callable
from os import PathLike
from pathlib import Path

MARK = "pdp-lightning"


class NewerFormat(ValueError):
    """The file is sound, but a later release wrote it."""


def check_version(source: object, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormat(
            f"{source} has format version {version}, and this pdp-lightning reads up to version "
            f"{newest}. Upgrade pdp-lightning."
        )


def has_mark(path: Path, mark: str = MARK) -> bool:
    with path.open("rb") as file:
        return mark.encode() in file.read(1024)


def check_replaceable(
    place: str | PathLike[str], is_ours: Callable[[Path], bool], overwrite: bool
) -> None:
    """An empty file, as a temporary one is, holds nothing to lose."""
    path = Path(place).expanduser()
    if path.is_file() and path.stat().st_size and not (overwrite or is_ours(path)):
        raise FileExistsError(
            f"{path} exists, and pdp-lightning did not write it. Choose another name, or replace "
            "it with overwrite=True (--overwrite)."
        )


def write_atomically(place: str | PathLike[str], content: bytes) -> None:
    """The file is whole or absent, wherever the process is killed. A URL goes through fsspec."""
    from fsspec.core import url_to_fs

    if "://" in str(place):
        store, place = url_to_fs(str(place))
        if "file" not in store.protocol:
            store.makedirs(str(place).rpartition("/")[0], exist_ok=True)
            store.pipe_file(place, content)
            return
    path = Path(place).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
