"""A saved dictionary's files, in a folder or on the hub."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, errors, hf_hub_download

from pathsum.dictionaries import saved
from pathsum.dictionaries.coders import Matrices
from pathsum.dictionaries.site_names import is_site
from pathsum.errors import PathsumError
from pathsum.model.checkpoint import read_tensors
from pathsum.model.config import read_json
from pathsum.model.hub import Hub
from pathsum.text import some_of

_CONFIG, _SAELENS, _SPARSIFY = "cfg.json", "sae_weights.safetensors", "sae.safetensors"
_LISTED = 6


def read_folder(name: str) -> tuple[Matrices, saved.Record]:
    """`name` is a folder, or a hub id followed by any folder within it: owner/name/layers.3."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        raise PathsumError(f"{name} is a file. Give the folder that holds it and its {_CONFIG}.")
    if name and path.is_dir():
        if not (path / _CONFIG).is_file():
            inside = (file.relative_to(path).as_posix() for file in path.glob(f"*/{_CONFIG}"))
            raise _not_one(name, inside)
        return _read(name, path.resolve().name, path.joinpath)
    if not (match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)((?:/\w[\w.-]*)*)/?", name)):
        raise PathsumError(
            f"{name[:200]!r} is not a folder, a .npy file of directions or a hub id. On the hub, a "
            "dictionary is owner/name, and then its folder if it has one."
        )
    repo, folder = match[1], PurePosixPath(match[2].lstrip("/"))
    return _read(name, folder.name, partial(_download, name, repo, folder))


def _download(name: str, repo: str, folder: PurePosixPath, file: str) -> Path:
    try:
        return Path(hf_hub_download(repo, str(folder / file)))
    except Exception as error:  # The hub lets its HTTP library's own errors through.
        absent = isinstance(error, errors.EntryNotFoundError)
        if file == _CONFIG and absent and not isinstance(error, errors.LocalEntryNotFoundError):
            raise _not_one(name, _listed(repo, folder)) from None
        cause = Hub(repo, None).explain(error, str(folder / file))
        raise PathsumError(f"{name} is not a folder here, and {cause}") from None


def _listed(repo: str, folder: PurePosixPath) -> list[str]:
    try:
        files = map(PurePosixPath, HfApi().list_repo_files(repo))
    except Exception:  # The list would only have made a refusal more helpful.
        return []
    return [str(file.relative_to(folder)) for file in files if file.is_relative_to(folder)]


def _read(name: str, folder: str, fetch: Callable[[str], Path]) -> tuple[Matrices, saved.Record]:
    config = read_json(fetch(_CONFIG), "Save or download the dictionary again.")
    by_sparsify = "d_sae" not in config and "k" in config
    file = fetch(_SPARSIFY if by_sparsify else _SAELENS)
    if not file.is_file():
        raise PathsumError(
            f"{name} has no {file.name}, which its {_CONFIG} calls for. Give a folder that SAELens or "
            "sparsify saved."
        )
    tensors = read_tensors([file], mapped=False)
    if not by_sparsify:
        return saved.saelens_coder(config, tensors, name), saved.saelens_record(config, name)
    # A folder of sparsify's is named for its module, and one that was renamed says nothing.
    is_module = is_site(folder) or re.search(r"(^|\.)(h|layers)\.[0-9]+\.", folder)
    record = saved.sparsify_record(config, name)._replace(writes=folder if is_module else None)
    return saved.sparsify_coder(config, tensors, name), record


def _not_one(name: str, files: Iterable[str]) -> PathsumError:
    folders = sorted(file.rpartition("/")[0] for file in files if file.endswith(f"/{_CONFIG}"))
    if not folders:
        return PathsumError(
            f"{name} has no {_CONFIG}. Give a folder that SAELens or sparsify saved."
        )
    return PathsumError(
        f"{name} has its dictionaries in folders: {some_of(folders, _LISTED)}. Give one, as "
        f"in {name.rstrip('/')}/{folders[0]}."
    )
