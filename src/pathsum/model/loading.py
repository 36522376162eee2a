"""From a model's name to its weights in the normal form, and its vocabulary."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pathsum.errors import PathsumError, check_choice, did_you_mean
from pathsum.model.checkpoint import Checkpoint, read_tensors
from pathsum.model.config import Config, read_json
from pathsum.model.families import ALIASES, assemble, family_of
from pathsum.model.repository import (
    Folder,
    Hub,
    Repository,
    has_weights,
    tokenizer_names,
    weights_names,
)
from pathsum.model.tokens import Vocabulary, read_vocabulary
from pathsum.model.transformer import Transformer

_DTYPES = {"float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True, eq=False)
class Loaded:
    """A model, and where it came from. If `stored` is empty, only its config was read."""

    name: str
    family: str
    weights: Transformer
    vocabulary: Vocabulary
    parameters: int
    weights_bytes: int
    stored: tuple[torch.dtype, ...]
    revision: str | None = None
    notes: tuple[str, ...] = ()


def load(
    name: str | os.PathLike[str],
    revision: str | None,
    device: str | torch.device,
    dtype: str | torch.dtype,
    *,
    download_weights: bool = True,
) -> Loaded:
    place, precision = _device(device), _dtype(dtype)
    if place.type == "mps" and precision == torch.float64:
        raise PathsumError("The device mps has no float64. Use float32, or the device cpu.")
    source = _locate(os.fspath(name), revision)
    repository = _nearest(source, need_weights=True)
    if "config.json" not in repository.names:
        raise PathsumError(f"{source} has no config.json. Give the folder that holds the model.")
    config_file = repository.file("config.json")
    values = read_json(config_file)

    # A trial with no tensors refuses an unsupported model before its weights are downloaded.
    checkpoint = Checkpoint(None, precision, place)
    weights = assemble(Config(values), checkpoint)
    files, notes = _tokenizer_files(repository, values.get("tokenizer_name"))
    vocabulary = read_vocabulary(files, len(weights.embed), _configured_bos(values))
    if download_weights or (isinstance(repository, Folder) and has_weights(repository)):
        tensors = read_tensors([repository.file(file) for file in weights_names(repository)])
        checkpoint = Checkpoint(tensors, precision, place)
        weights = assemble(Config(values), checkpoint)
    return Loaded(
        name=source.repo if isinstance(source, Hub) else str(source),
        family=family_of(Config(values)),
        weights=weights,
        vocabulary=vocabulary,
        parameters=checkpoint.parameters,
        weights_bytes=checkpoint.held_bytes,
        stored=tuple(sorted(checkpoint.stored, key=str)),
        # The hub's cache keeps each commit in a folder of that name.
        revision=config_file.parent.name if isinstance(source, Hub) else None,
        notes=notes,
    )


def _configured_bos(values: dict[str, Any]) -> object:
    return values.get("bos_token_id", (values.get("text_config") or {}).get("bos_token_id"))


def _locate(name: str, revision: str | None) -> Repository:
    path = Path(os.path.expanduser(name))
    # A folder that merely shares an alias's name, such as one for results, does not hide it.
    if name and os.path.isdir(path) and (name not in ALIASES or (path / "config.json").exists()):
        if revision:
            raise PathsumError(f"{name} is a local folder, which has no revisions. Leave it out.")
        return Folder(path)
    if name.lower() in ALIASES:
        return Hub(ALIASES[name.lower()], revision)
    if os.path.isfile(path):
        raise PathsumError(f"{name} is a file. Give the folder that holds it and its config.json.")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return Hub(name, revision)
    raise PathsumError(
        f"{name[:200]!r} is not a folder, a hub id (owner/name) or an alias such as gpt2."
        + did_you_mean(name, ALIASES)
    )


def _nearest(source: Repository, *, need_weights: bool) -> Repository:
    """The cache if it has all that is needed, so that a cached model never waits for the network."""
    cached = source.cached() if isinstance(source, Hub) else None
    if cached is None or (need_weights and not has_weights(cached)):
        return source
    if tokenizer_names(cached):
        return cached
    if "config.json" in cached.names and "tokenizer_name" in read_json(cached.file("config.json")):
        return cached
    try:
        return source if tokenizer_names(source) else cached
    except PathsumError:
        return cached


def _tokenizer_files(
    repository: Repository, elsewhere: object
) -> tuple[dict[str, Path], tuple[str, ...]]:
    """The model's own tokenizer, or the one that its config names. Also a note if that failed."""
    if tokenizer_names(repository) or not isinstance(elsewhere, str):
        return {name: repository.file(name) for name in tokenizer_names(repository)}, ()
    try:
        other = _nearest(_locate(elsewhere, None), need_weights=False)
        return {name: other.file(name) for name in tokenizer_names(other)}, ()
    except PathsumError as error:
        return {}, (f"The tokenizer is missing, so tokens are given and shown as ids. {error}",)


def _dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name in ("float16", "bfloat16"):
        raise PathsumError(
            f"Paths would not add up in {name}. Use float32 or float64: weights stored in {name} "
            "are widened for you."
        )
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def _device(device: str | torch.device) -> torch.device:
    kind, _, index = str(device).partition(":")
    check_choice("device", kind, ("auto", "cpu", "cuda", "mps"))
    if kind in ("auto", "cpu"):
        return torch.device("cuda" if kind == "auto" and torch.cuda.is_available() else "cpu")
    count = torch.cuda.device_count() if kind == "cuda" else torch.mps.device_count()
    if (index or "0") not in map(str, range(count)):
        raise PathsumError(f"The device {device} is not available here. Use the device cpu.")
    return torch.device(device)
