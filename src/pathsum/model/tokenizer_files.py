"""A vocabulary from a tokenizer's files, or from a tokenizer in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers

from pathsum.errors import PathsumError
from pathsum.files import read_text
from pathsum.model.byte_pairs import KINDS, add_tokens, class_of, read_byte_pairs
from pathsum.model.chat import ChatTemplate
from pathsum.model.config import read_json
from pathsum.model.repository import Repository, tokenizer_files
from pathsum.model.tokens import Subwords, Vocabulary, parse_ids

# Most repositories lack the other optional files, so it is no news that the cache does too.
_EXPECTED = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
# In these families transformers 5 takes no notice of the class that a tokenizer names.
_CLASS_IGNORED = (
    *("mistral", "mistral3", "ministral", "ministral3", "mixtral"),
    *("granite", "olmo2", "olmo3", "phi3", "qwen2"),
)


class Tokens(NamedTuple):
    vocabulary: Vocabulary
    notes: tuple[str, ...] = ()


class _Unread(Vocabulary):
    """Ids alone, for a model whose tokenizer is there but cannot be used."""

    def __init__(self, size: int, bos: int | None, reason: str) -> None:
        super().__init__(size, bos)
        self.reason = (
            f"{reason} Write a tokenizer.json with transformers, by "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder), or give that tokenizer to "
            "pathsum.load."
        )

    def encode(self, text: str) -> list[int]:
        try:
            return parse_ids(text, "")
        except PathsumError:
            raise PathsumError(f'{self.reason} Until then, give ids, like "5 17 3".') from None


def read_tokens(
    repositories: Sequence[Repository],
    config: Mapping[str, Any],
    rows: int,
    *,
    needed: bool = False,
) -> Tokens:
    """From the first that has a tokenizer. Unless one is `needed`, a model can do with ids.

    `config` is the model's, and `rows` is the size of its embedding.
    """
    for repository in repositories:
        if files := tokenizer_files(repository):
            vocabulary = _from_files(repository, files, config, rows)
            break
    else:
        vocabulary = Vocabulary(rows, _within(_configured(config, "bos"), rows))
    notes = _cache_notes(repositories)
    if isinstance(vocabulary, _Unread):
        if needed:
            raise PathsumError(vocabulary.reason)
        notes += (f"Tokens are given and shown as ids. {vocabulary.reason}",)
    elif needed and not vocabulary.reads_text:
        raise PathsumError(" ".join([_absence(repositories[0]), *notes]))
    return Tokens(vocabulary, notes)


def live_tokens(tokenizer: Any, config: Mapping[str, Any], rows: int) -> Tokens:
    """From a tokenizer of transformers or of tokenizers. It is copied, and never changed."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise PathsumError(
            f"A {type(tokenizer).__name__} is not a tokenizer that pathsum can read. Give a fast "
            "tokenizer from transformers, or a Tokenizer from tokenizers."
        )
    keys = (
        "bos_token",
        "eos_token",
        "pad_token",
        "unk_token",
        "chat_template",
        "split_special_tokens",
    )
    settings = {key: getattr(tokenizer, key) for key in keys if hasattr(tokenizer, key)}
    return Tokens(_subwords(Tokenizer.from_str(backend.to_str()), settings, config, rows))


def _from_files(
    home: Repository, files: Mapping[str, Path], config: Mapping[str, Any], rows: int
) -> Vocabulary:
    settings, bos = _settings(files), _configured(config, "bos")
    own_config = read_json(files["config.json"]) if "config.json" in files else config
    name = class_of(settings, own_config)
    if name in KINDS and KINDS[name].tokens["bos_token"] is None:
        settings.setdefault("bos_token", None)
    if "tokenizer.json" in files:
        tokenizer = _whole(files["tokenizer.json"])
        if config.get("model_type") not in _CLASS_IGNORED:
            _set_prefix_space(tokenizer, name, settings)
        # The older list of added tokens is worth a request only if the model has rows for more.
        could_add = "added_tokens_decoder" not in settings and tokenizer.get_vocab_size() < rows
        if could_add and home.has("added_tokens.json", optional=True):
            files = {**files, "added_tokens.json": home.file("added_tokens.json")}
        add_tokens(tokenizer, files, settings)
        return _subwords(tokenizer, settings, config, rows)
    if "tokenizer.model" in files:
        reason = f"{home} has its tokenizer only as tokenizer.model, which pathsum cannot read."
        return _Unread(rows, _within(bos, rows), reason)
    if name not in KINDS:
        reason = (
            f"{home} has only vocab.json and merges.txt, and how they cut text depends on the "
            f"tokenizer_class, which is {name[:80] if name else 'not given'}. pathsum knows "
            f"{', '.join(KINDS)}."
        )
        return _Unread(rows, _within(bos, rows), reason)
    return _subwords(read_byte_pairs(files, settings, KINDS[name]), settings, config, rows)


def _absence(repository: Repository) -> str:
    held = ", ".join(sorted(repository.names)[:8]) or "no files"
    return f"{repository} has no tokenizer.json, and no vocab.json with merges.txt. It has {held}."


def _cache_notes(repositories: Sequence[Repository]) -> tuple[str, ...]:
    return tuple(
        f"The cache has no {' or '.join(lacking)} for {repository}, and the hub could not be asked. "
        "If it has more, the tokens or the BOS may be wrong here. Load it once with a connection."
        for repository in repositories
        if (lacking := [name for name in _EXPECTED if name in repository.unknown])
    )


def _settings(files: Mapping[str, Path]) -> dict[str, Any]:
    special, settings = (
        read_json(files[name]) if name in files else {}
        for name in ("special_tokens_map.json", "tokenizer_config.json")
    )
    # As in transformers, the map has the last word in the files from before added_tokens_decoder.
    settings = special | settings if "added_tokens_decoder" in settings else settings | special
    if "chat_template.jinja" in files:
        settings["chat_template"] = read_text(files["chat_template.jinja"])
    return settings


def _whole(file: Path) -> Tokenizer:
    try:
        return Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises the bare class.
        raise PathsumError(
            f"{file} cannot be read as a tokenizer ({error}). Restore it from the model's source."
        ) from None


def _set_prefix_space(tokenizer: Tokenizer, name: str | None, settings: Mapping[str, Any]) -> None:
    """Where a space is put before text. For these classes the settings overrule tokenizer.json."""
    prefix = settings.get("add_prefix_space")
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        if name in KINDS and prefix is not None:
            tokenizer.pre_tokenizer.add_prefix_space = bool(prefix)
    # Some byte-level tokenizers name Llama's class too, and have no such mark for a space.
    elif name == "LlamaTokenizer" and tokenizer.token_to_id("\u2581") is not None:
        # Older files do it in the normalizer, which puts one after every special token too.
        where = "always" if settings.get("legacy") else "first"
        scheme = where if prefix is None or prefix else "never"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _configured(config: Mapping[str, Any], role: str) -> object:
    key, text = f"{role}_token_id", config.get("text_config")
    return config.get(key, text.get(key) if isinstance(text, dict) else None)


def _put_first(tokenizer: Tokenizer) -> int | None:
    """The token that the post-processor puts before a text, which is all that transformers goes by."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoding = tokenizer.post_process(Tokenizer(models.WordLevel({"a": 0}, "a")).encode("a"))
    return encoding.ids[0] if encoding.special_tokens_mask[0] else None


def _subwords(
    tokenizer: Tokenizer, settings: Mapping[str, Any], config: Mapping[str, Any], rows: int
) -> Subwords:
    special = {key: text for key, value in settings.items() if (text := _content(value))}

    def id_of(role: str) -> object:
        # A null here overrules the config, as some configs name a BOS that the model never saw.
        if f"{role}_token" in settings:
            return tokenizer.token_to_id(special.get(f"{role}_token", ""))
        return _configured(config, role)

    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    first = _put_first(tokenizer)
    bos = _within(id_of("bos") if first is None else first, min(rows, tokenizer.get_vocab_size()))
    vocabulary = Subwords(tokenizer, rows, bos)
    # Texts were joined by the end-of-text token in training, so it stood before each. Published
    # circuits and dictionaries put it there, as TransformerLens does with its own models' BOS.
    eos = id_of("eos")
    ends_texts = bos in (eos if isinstance(eos, list) else [eos])
    by_transformer_lens = config.get("model_type") is None and "d_model" in config
    customary = (ends_texts or by_transformer_lens) and not settings.get("chat_template")
    vocabulary.adds_bos = bos is not None and (first is not None or customary)
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = {str(e.get("name")): e.get("template") for e in source if isinstance(e, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    if isinstance(source, str):
        tokens = {key: text for key, text in special.items() if key.endswith("_token")}
        vocabulary.template = ChatTemplate(source, tokens)
    return vocabulary


def _within(token: object, size: int) -> int | None:
    return token if type(token) is int and 0 <= token < size else None


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
