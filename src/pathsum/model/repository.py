"""Which of a model's files are needed, from a local folder or from the hub."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from pathsum.errors import PathsumError
from pathsum.model.config import read_json
from pathsum.model.hub import Hub

# In order of preference. An index names the shards that hold the weights.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model_final.pth",
)
# Likewise.
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class Directory:
    """Answers as a `Hub` does. Here every file is at hand, and none is unknown."""

    path: Path
    commit = None
    unknown = ()

    @cached_property
    def names(self) -> Collection[str]:
        """With any broken links, as the model without their files may be another model."""
        try:
            entries = self.path.iterdir()
            return [file.name for file in entries if file.is_file() or not file.exists()]
        except OSError as error:
            raise PathsumError(f"{self.path} cannot be read: {error.strerror}.") from None

    @property
    def at_hand(self) -> Collection[str]:
        return self.names

    def folders_with(self, name: str) -> list[str]:
        return sorted(file.parent.name for file in self.path.glob(f"*/{name}"))

    def has(self, name: str, *, optional: bool = False) -> bool:
        return name in self.names

    def file(self, name: str) -> Path:
        file = self.path / name
        if file.is_symlink() and not file.exists():
            raise PathsumError(
                f"{file} is a link to a file that is not there. Restore that file, or remove the link."
            )
        return file

    def __str__(self) -> str:
        return str(self.path)


Repository = Directory | Hub


def config_file(repository: Repository) -> Path:
    if repository.has("config.json"):
        return repository.file("config.json")
    if any(name.endswith(".gguf") for name in repository.names):
        raise PathsumError(
            f"{repository} is quantised as GGUF. Use the model's original checkpoint, or load it with "
            "transformers' `gguf_file=`, which decodes it, and give pathsum that object."
        )
    raise PathsumError(f"{repository} has no config.json. Give the folder that holds the model.")


def weights_at_hand(repository: Repository) -> list[Path]:
    """The weights' files if none has to be downloaded, or else nothing."""
    at_hand = repository.at_hand
    for name in (*_WEIGHTS, *_toy_weights(at_hand)):
        if name in at_hand and set(shards := _shards(repository, name)) <= set(at_hand):
            return [repository.file(shard) for shard in shards]
    return []


def has_weights(repository: Repository) -> bool:
    if set(_WEIGHTS) & set(repository.at_hand):
        return True
    return any(repository.has(name, optional=True) for name in _WEIGHTS)


def weights_files(repository: Repository) -> list[Path]:
    """Weights that are at hand in any format are used, to spare a download."""
    if files := weights_at_hand(repository):
        return files
    name = next(filter(repository.has, _WEIGHTS), None)
    name = name or next(iter(_toy_weights(repository.names)), None)
    if name is None:
        raise PathsumError(
            f"{repository} has no weights that pathsum reads. It needs one of {', '.join(_WEIGHTS)}."
        )
    return [repository.file(shard) for shard in _shards(repository, name)]


def tokenizer_files(repository: Repository) -> dict[str, Path]:
    """The tokenizer's files by name, or none."""
    for vocabulary in _VOCABULARIES:
        if all(repository.has(name, optional=True) for name in vocabulary):
            settings: tuple[str, ...] = _TOKENIZER_SETTINGS
            if "tokenizer.json" not in vocabulary:
                # These hold what tokenizer.json would: the added tokens, and a clue to the class.
                settings += ("added_tokens.json", "config.json")
            found = [name for name in settings if repository.has(name, optional=True)]
            return {name: repository.file(name) for name in (*found, *vocabulary)}
    return {}


def _toy_weights(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith("final.pth"))


def _shards(repository: Repository, name: str) -> list[str]:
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
