"""A saved dictionary's files, in a folder or on the hub."""

import os
import re
from pathlib import Path

from pathsum.dictionaries import gemma_scope, saved
from pathsum.dictionaries.coders import Matrices
from pathsum.dictionaries.names import release_advice
from pathsum.dictionaries.site_names import is_site
from pathsum.errors import PathsumError
from pathsum.model.checkpoint import read_tensors
from pathsum.model.config import read_json
from pathsum.model.hub import Hub
from pathsum.model.repository import Directory, Repository
from pathsum.text import some_of

_CONFIG, _SAELENS, _SPARSIFY = "cfg.json", "sae_weights.safetensors", "sae.safetensors"
_LISTED = 6
_MARKS = (_CONFIG, *gemma_scope.FILES)  # A dictionary's folder has one of these.


def read_folder(name: str) -> tuple[Matrices, saved.Record]:
    """`name` is a folder, or a hub id followed by any folder within it: owner/name/layers.3."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        raise PathsumError(f"{name} is a file. Give the folder that holds it.")
    if name and path.is_dir():
        return _read(name, path.resolve().as_posix(), Directory(path))
    if advice := release_advice(name):
        raise PathsumError(advice)
    if not (match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)((?:/\w[\w.:+=-]*)*)/?", name)):
        raise PathsumError(
            f"{name[:200]!r} is not a folder, a .npy file of directions or a hub id. On the hub, a "
            "dictionary is owner/name, and then its folder if it has one."
        )
    hub = Hub(match[1], folder=match[2].lstrip("/"))
    try:
        _is_one(hub)
    except PathsumError as error:
        raise PathsumError(f"{name} is not a folder here, and {error}") from None
    return _read(name, match[1] + match[2], hub)


def _is_one(home: Repository) -> bool:
    return not set(_MARKS).isdisjoint(home.at_hand) or any(map(home.has, _MARKS))


def _read(name: str, place: str, home: Repository) -> tuple[Matrices, saved.Record]:
    if not _is_one(home):
        raise _not_one(name, [folder for mark in _MARKS for folder in home.folders_with(mark)])
    if not set(gemma_scope.FILES).isdisjoint(home.at_hand) or not home.has(_CONFIG):
        return gemma_scope.read_scope(name, place, home)
    folder = place.rpartition("/")[2]
    config = read_json(home.file(_CONFIG), "Save or download the dictionary again.")
    by_sparsify = "d_sae" not in config and "k" in config
    weights = _SPARSIFY if by_sparsify else _SAELENS
    if not home.has(weights):
        raise PathsumError(
            f"{name} has no {weights}, which its {_CONFIG} calls for. Give a folder that SAELens or "
            "sparsify saved."
        )
    tensors = read_tensors([home.file(weights)], mapped=False)
    if not by_sparsify:
        return saved.saelens_coder(config, tensors, name), saved.saelens_record(config, name)
    # A folder of sparsify's is named for its module, and one that was renamed says nothing.
    is_module = is_site(folder) or re.search(r"(^|\.)(h|layers)\.[0-9]+\.", folder)
    record = saved.sparsify_record(config, name)._replace(writes=folder if is_module else None)
    return saved.sparsify_coder(config, tensors, name), record


def _not_one(name: str, folders: list[str]) -> PathsumError:
    if not folders:
        return PathsumError(
            f"{name} has no {_CONFIG}. Give a folder from SAELens, sparsify or Gemma Scope."
        )
    return PathsumError(
        f"{name} has its dictionaries in folders: {some_of(folders, _LISTED)}. Give one, as "
        f"in {name.rstrip('/')}/{folders[0]}."
    )
