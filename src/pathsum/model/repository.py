"""Where a model's files are: a local folder, the hub's cache, or the hub itself."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from pathsum.errors import PathsumError
from pathsum.model.config import read_json

# In order of preference. An index names the shards that hold the weights.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model_final.pth",
)
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"))
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class Folder:
    path: Path

    @cached_property
    def names(self) -> Collection[str]:
        try:
            return [file.name for file in self.path.iterdir() if file.is_file()]
        except OSError as error:
            raise PathsumError(f"{self.path} cannot be read: {error.strerror}.") from None

    def file(self, name: str) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Hub:
    """Each file is downloaded when it is first asked for."""

    repo: str
    revision: str | None

    @cached_property
    def names(self) -> Collection[str]:
        try:
            return HfApi().list_repo_files(self.repo, revision=self.revision)
        except Exception as error:  # The hub lets its HTTP library's own errors through.
            raise self._explain(error) from None

    def file(self, name: str) -> Path:
        try:
            return Path(hf_hub_download(self.repo, name, revision=self.revision))
        except Exception as error:
            raise self._explain(error) from None

    def cached(self) -> Folder | None:
        """What has been downloaded so far. This never uses the network."""
        try:
            for name in ("config.json", *(files[0] for files in _VOCABULARIES)):
                found = try_to_load_from_cache(self.repo, name, revision=self.revision)
                if isinstance(found, str):
                    return Folder(Path(found).parent)
        except errors.HFValidationError as error:
            raise self._explain(error) from None
        return None

    def _explain(self, error: BaseException) -> PathsumError:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError):
            return PathsumError(f"{self.repo[:200]!r} is neither a folder nor a valid hub id.")
        if isinstance(error, errors.GatedRepoError):
            cause = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = "that revision does not exist. Give a branch, a tag or a commit"
        elif status in (401, 403, 404):
            cause = (
                f"the hub answered {status}. Check the name and the revision; if the model is "
                "private or gated, run `hf auth login`"
            )
        elif (
            isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError)
        ):
            cause = (
                f"{error.strerror}. Free some space, or set HF_HOME to a folder you can write to"
            )
        else:
            cause = (
                f"it is not in the cache and the hub did not answer ({type(error).__name__}). "
                "Check the connection, or give a local folder"
            )
        return PathsumError(f"{self} could not be fetched: {cause}.")

    def __str__(self) -> str:
        return self.repo + (f" at {self.revision}" if self.revision else "")


Repository = Folder | Hub


def weights_name(repository: Repository) -> str | None:
    """The file that holds the weights, or their index."""
    toys = sorted(name for name in repository.names if name.endswith("final.pth"))
    return next((name for name in (*_WEIGHTS, *toys) if name in repository.names), None)


def weights_names(repository: Repository) -> list[str]:
    name = weights_name(repository)
    if name is None:
        raise PathsumError(
            f"{repository} has no weights that pathsum reads. It needs one of {', '.join(_WEIGHTS)}."
        )
    if not name.endswith(".index.json"):
        return [name]
    index = repository.file(name)
    places = read_json(index).get("weight_map")
    shards = list(places.values()) if isinstance(places, dict) else []
    if not shards or not all(isinstance(s, str) and PurePosixPath(s).name == s for s in shards):
        raise PathsumError(
            f"{index} must have a weight_map that names files beside it. Save the model again."
        )
    return sorted(set(shards))


def has_weights(folder: Folder) -> bool:
    return weights_name(folder) is not None and set(weights_names(folder)) <= set(folder.names)


def tokenizer_names(repository: Repository) -> list[str]:
    """The tokenizer's files, or none. The vocabulary is last, so if it is cached they all are."""
    for vocabulary in _VOCABULARIES:
        if set(vocabulary) <= set(repository.names):
            return [
                name for name in (*_TOKENIZER_SETTINGS, *vocabulary) if name in repository.names
            ]
    return []
