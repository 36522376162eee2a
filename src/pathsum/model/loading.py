"""From a model's name to its weights in the normal form, and its vocabulary."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError, did_you_mean
from pathsum.model import live
from pathsum.model.checkpoint import Checkpoint, device_of, read_tensors
from pathsum.model.config import Config, read_json
from pathsum.model.families import ALIASES as ALIASES
from pathsum.model.families import assemble, family_of
from pathsum.model.families.adapting import adapted, decodable, resized
from pathsum.model.hub import Hub
from pathsum.model.live import check_not_offloaded, main_device, notes_on_copying
from pathsum.model.lora_files import SETTINGS, SavedAdapter
from pathsum.model.precision import dtype_of, widens
from pathsum.model.repository import (
    Directory,
    Repository,
    config_file,
    has_weights,
    weights_at_hand,
    weights_files,
)
from pathsum.model.tokenizer_files import end_tokens, live_tokens, read_tokens
from pathsum.model.tokens import Reply, Vocabulary
from pathsum.model.transformer import Transformer
from pathsum.model.watching import FileWatch, Watch, memory_of, within

_GENERATION = "generation_config.json"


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
    unused_keys: tuple[str, ...] = ()  # notes on the config that only `info` shows
    # What another process would pass to `load`: name, revision, device and dtype.
    origin: tuple[str, str | None, str, str] | None = None
    # For a model in memory: what notices a change to it, and the tokenizer that came with it.
    watch: Watch | None = None
    tokenizer: object = None
    mapped_files: FileWatch | None = None  # if some weights are read from their files on each use
    adapter_rank: int = 0  # the most by which an adapter has changed the rank of any matrix
    # The model that this one is contrasted with, if there is one, and the mean of their weights.
    other: "Loaded | None" = None
    mean: Transformer | None = None
    hashes: tuple[str, str, str] | None = None  # if its weights are no longer kept as they came
    end_tokens: Callable[[], frozenset[int]] = frozenset  # They may have to be fetched.

    def reply(self, ids: Sequence[int]) -> Reply:
        """From generated tokens, of which the last may be an end token."""
        finished = bool(ids) and ids[-1] in self.end_tokens()
        own = ids[: len(ids) - finished]
        return Reply(self.vocabulary.text(own), own, finished)

    @property
    def both(self) -> list["Loaded"]:
        return [self, self.other] if self.other else [self]

    @property
    def context(self) -> int:
        return min(model.weights.context for model in self.both)

    def check_files(self) -> None:
        for model in self.both:
            if model.mapped_files:
                model.mapped_files.check()

    def check_unchanged(self, made: str) -> None:
        """For what holds one run's activations, and shares the weights."""
        self.check_files()
        for model in self.both:
            if model.watch and model.watch.overwritten():
                raise PathsumError(
                    f"The weights of {model.name} have changed since {made} was made. Ask again. To "
                    "keep one from before a change, load a copy.deepcopy of the model."
                )

    def current(self) -> "Loaded":
        """This, or else the model in memory as it is now, if it has changed."""
        self.check_files()
        if self.watch is None or not self.watch.changed():
            return self
        try:
            now = _adopt(self.watch.model, self.tokenizer, self.weights.device, self.weights.dtype)
        except PathsumError as error:
            raise PathsumError(f"{self.name} has changed since it was loaded. {error}") from None
        note = "The model in memory has changed since it was loaded, so it was read again."
        return replace(now, notes=(note, *now.notes))

    def embed(self, ids: Sequence[Sequence[int]]) -> Float[Tensor, "prompt pos n"]:
        """The model's `inputs`, with the mean ones for a blank or a ghost."""
        embeddings = self.weights.inputs(ids)
        if any(min(prompt) < 0 for prompt in ids):
            embeddings[torch.tensor(ids, device=embeddings.device) < 0] = self._mean_embedding
        return embeddings

    @cached_property
    def _mean_embedding(self) -> Float[Tensor, "n"]:
        weights, count = self.weights, self.vocabulary.size

        def mean(table: Tensor, scale: float = 1.0) -> Tensor:
            sums = [piece.to(weights.dtype).sum(0) for piece in table[:count].split(1024)]
            return torch.stack(sums).sum(0) * (scale / count)

        plain = mean(weights.embed, weights.embed_scale)
        return torch.cat([plain, mean(weights.per_layer.table)]) if weights.per_layer else plain

    @cached_property
    def embedding_spread(self) -> Float[Tensor, ""]:
        """The standard deviation of all entries of the token embeddings."""
        weights, real = self.weights, self.weights.embed[: self.vocabulary.size]
        mean = self._mean_embedding[: weights.width].mean() / weights.embed_scale
        squares = [(piece.to(weights.dtype) - mean).square().sum() for piece in real.split(1024)]
        return (torch.stack(squares).sum() / real.numel()).sqrt() * weights.embed_scale

    @property
    def fingerprint(self) -> str:
        """Changes if the model is trained further or replaced: a hash of a row of each layer."""
        weights = self.weights
        matrices = [weights.embed, *(block.mixer.output.weight for block in weights.blocks)]
        rows = torch.cat([matrix[0].float() for matrix in matrices]).cpu().numpy().tobytes()
        return hashlib.sha256(rows).hexdigest()[:16]


def load(
    name: str | os.PathLike[str],
    revision: str | None,
    device: str | torch.device,
    dtype: str | torch.dtype,
    *,
    tokenizer: object = None,
    download_weights: bool = True,
    sharing: Sequence[Tensor] = (),
    with_adapter: bool = True,
) -> Loaded:
    """A matrix that equals one of those that it is `sharing` takes no memory of its own."""
    place = device_of(device)
    precision = dtype_of(dtype, place)
    source = _locate(os.fspath(name), revision)
    saved = SavedAdapter(source) if source.has(SETTINGS, optional=True) else None
    base = _base_of(saved) if saved else source
    if not with_adapter:
        source, saved = base, None
    values = read_json(config_file(base))
    adapter = saved.read() if saved and (download_weights or saved.is_at_hand) else None
    if adapter:
        values = resized(values, adapter)

    # A trial with no tensors refuses an unsupported model before its weights are downloaded.
    checkpoint = Checkpoint(None, precision, place)
    config = Config(values)
    weights = assemble(config, checkpoint)
    homes = [source] if base is source else [source, base]
    vocabulary, notes = _tokens(tokenizer, homes, values, len(weights.embed))
    held, stored = checkpoint.parameters * precision.itemsize, set()
    said = str(values.get("dtype") or values.get("torch_dtype"))
    narrow = [each for each in (torch.bfloat16, torch.float16) if str(each) == f"torch.{said}"]
    is_packed = bool(values.get("quantization_config"))
    widened = bool(narrow) and not is_packed and widens(held, narrow, precision, place)
    if narrow and not widened:
        held = checkpoint.parameters * 2
    adapter_is_read = adapter is not None or saved is None
    mapped_files, connected = None, download_weights and not weights_at_hand(base)
    if download_weights or (adapter_is_read and weights_at_hand(base)):
        files = weights_files(base)
        maps = not (widened or sharing)
        watch, tensors = FileWatch(files), read_tensors(files, mapped=maps, sharing=sharing)
        mapping = memory_of(tensors.values()) if maps else set()
        tensors = decodable(tensors, values)
        if adapter:
            # A merged matrix is in the precision of the computation, whatever it was stored in.
            stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
            tensors = adapted(tensors, adapter, values, precision)
        checkpoint = Checkpoint(tensors, precision, place)
        del tensors  # so that each is let go of as it is widened
        weights, held = assemble(Config(values), checkpoint), checkpoint.held_bytes
        # Without `download_weights` the weights are only counted, and need not be read through.
        if download_weights and (mapped := within(mapping, checkpoint.taken)):
            watch.follow(mapped)
            mapped_files = watch
        watch.check_reading()
    if saved:
        onto = "the weights beside it" if base is source else base
        notes = (f"This is a LoRA adapter, merged into {onto}.", *notes)
    place_name = source.repo if isinstance(source, Hub) else str(source.path.absolute())
    return Loaded(
        name=source.repo if isinstance(source, Hub) else str(source),
        family=family_of(Config(values)),
        weights=weights,
        vocabulary=vocabulary,
        parameters=checkpoint.parameters,
        weights_bytes=held,
        stored=tuple(sorted(stored or checkpoint.stored, key=str)),
        revision=source.commit,
        notes=(*config.notes, *notes),
        unused_keys=tuple(config.unused_keys),
        origin=None if tokenizer else (place_name, revision, str(device), str(precision)),
        mapped_files=mapped_files,
        adapter_rank=adapter.rank if adapter else 0,
        end_tokens=_end_tokens(base, values, vocabulary, connected=connected),
    )


def adopt(
    model: torch.nn.Module, tokenizer: object, device: str | torch.device, dtype: str | torch.dtype
) -> Loaded:
    """A model that is in memory. By default it stays on its own device."""
    return _adopt(model, tokenizer, None if device == "auto" else device_of(device), dtype)


def _adopt(
    model: torch.nn.Module, tokenizer: object, place: torch.device | None, dtype: str | torch.dtype
) -> Loaded:
    state = live.state_of(model)
    tensors = state.tensors
    check_not_offloaded(tensors)
    place = place or main_device(tensors)
    precision = dtype_of(dtype, place)
    copying = notes_on_copying(tensors, place)
    tensors = decodable(tensors, state.config)
    if state.adapter.updates:
        tensors = adapted(tensors, state.adapter, state.config, precision)
    checkpoint = Checkpoint(tensors, precision, place, live=True, wrapped=state.wrapped)
    config = Config(state.config, "The model's config")
    weights = assemble(config, checkpoint)
    given = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    origin = {"tokenizer_name": state.config.get("_name_or_path") or None}
    vocabulary, notes = _tokens(given, [], origin | state.config, len(weights.embed))
    live.compare(
        model, weights, vocabulary.size, quantised=bool(state.config.get("quantization_config"))
    )
    return Loaded(
        name=state.name,
        family=family_of(Config(state.config)),
        weights=weights,
        vocabulary=vocabulary,
        parameters=checkpoint.parameters,
        weights_bytes=checkpoint.held_bytes,
        stored=tuple(sorted(checkpoint.stored, key=str)),
        notes=(*config.notes, *state.notes, *copying, *notes),
        unused_keys=tuple(config.unused_keys),
        watch=Watch(model, checkpoint.taken),
        tokenizer=tokenizer,
        adapter_rank=state.adapter.rank,
        end_tokens=partial(end_tokens, [state.generation, state.config], vocabulary),
    )


def _end_tokens(
    home: Repository, config: dict[str, Any], vocabulary: Vocabulary, *, connected: bool
) -> Callable[[], frozenset[int]]:
    """Only a reply needs their file. So if it is not at hand, or is damaged, the model still loads."""
    if connected or _GENERATION in home.at_hand or isinstance(home, Directory):
        with suppress(PathsumError):
            return partial(frozenset, _read_end_tokens(home, config, vocabulary))
    afresh = Hub(home.repo, home.revision) if isinstance(home, Hub) else home
    return partial(_read_end_tokens, afresh, config, vocabulary)


def _read_end_tokens(
    home: Repository, config: dict[str, Any], vocabulary: Vocabulary
) -> frozenset[int]:
    has_own = home.has(_GENERATION, optional=True)
    return end_tokens([read_json(home.file(_GENERATION)) if has_own else {}, config], vocabulary)


def _base_of(adapter: SavedAdapter) -> Repository:
    """As in transformers, a whole model beside an adapter is its base, whatever the adapter names."""
    home = adapter.repository
    if home.has("config.json", optional=True) and has_weights(home):
        return home
    name, revision = adapter.base
    advice = (
        f"Set base_model_name_or_path in its {SETTINGS} to the base's hub id or folder, or load it "
        "with peft and give pathsum the result."
    )
    if not name:
        raise PathsumError(f"{home} is an adapter with no base model. {advice}")
    try:
        base = _locate(name, None if os.path.isdir(name) else revision)
        if base.has(SETTINGS, optional=True):
            raise PathsumError("That is an adapter too.")
        config_file(base)
    except PathsumError as error:
        raise PathsumError(f"{home} is an adapter for {name[:200]}. {error} {advice}") from None
    return base


def _tokens(
    tokenizer: object, repositories: Sequence[Repository], config: dict[str, Any], rows: int
) -> tuple[Vocabulary, tuple[str, ...]]:
    """From the tokenizer given, the model's own, or the one that its config names. With notes."""
    if isinstance(tokenizer, str | os.PathLike):
        return read_tokens([_locate(os.fspath(tokenizer), None)], config, rows, needed=True)
    if tokenizer is not None:
        return live_tokens(tokenizer, config, rows), ()
    vocabulary, notes = read_tokens(repositories, config, rows)
    if not vocabulary.reads_text and isinstance(name := config.get("tokenizer_name"), str):
        try:
            return _tokens(name, [], config, rows)
        except PathsumError as error:
            notes = (f"The tokenizer is missing, so tokens are given and shown as ids. {error}",)
    return vocabulary, notes


def _locate(name: str, revision: str | None) -> Repository:
    path = Path(os.path.expanduser(name))
    # A folder that merely shares an alias's name, such as one for results, does not hide it.
    if name and os.path.isdir(path) and (name not in ALIASES or (path / "config.json").exists()):
        if revision:
            raise PathsumError(f"{name} is a local folder, which has no revisions. Leave it out.")
        return Directory(path)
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
