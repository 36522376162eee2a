"""A vocabulary from a tokenizer's files, or from a tokenizer in memory.

A tokenizer.json is read here, with what the files beside it change. The older formats do not say
how text is cut. That is in transformers' classes, so for those formats alone it is imported.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

from pathsum.errors import PathsumError, need_extra
from pathsum.files import read_text
from pathsum.model.chat import ChatTemplate
from pathsum.model.config import read_json
from pathsum.model.repository import Repository, tokenizer_files
from pathsum.model.tokens import Subwords, Vocabulary

# Most repositories lack the other optional files, so it is no news that the cache does too.
_EXPECTED = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
# In these families transformers 5 takes no notice of the class that a tokenizer names.
_CLASS_IGNORED = (
    *("mistral", "mistral3", "ministral", "ministral3", "mixtral"),
    *("granite", "olmo2", "olmo3", "phi3", "qwen2"),
)
# The classes of byte-level tokenizer, each with the families that use it when no class is named.
_BYTE_LEVEL: dict[str, tuple[str | None, ...]] = {
    "GPT2Tokenizer": ("gpt2", "gpt_neo", "gptj", "opt", "phi", None),
    "CodeGenTokenizer": (),
    "GPTNeoXTokenizer": ("gpt_neox", "olmo", "olmoe"),
    "Qwen2Tokenizer": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBE = "a b"


def read_tokens(
    repositories: Sequence[Repository],
    config: Mapping[str, Any],
    rows: int,
    *,
    needed: bool = False,
) -> tuple[Vocabulary, tuple[str, ...]]:
    """From the first that has a tokenizer, with notes.

    Unless one is `needed`, a model can do with ids. `config` is the model's, and `rows` is the size
    of its embedding.
    """
    for repository in repositories:
        if files := tokenizer_files(repository):
            vocabulary = _from_files(repository, files, config, rows)
            break
    else:
        vocabulary = Vocabulary(rows, _within(_configured(config, "bos"), rows))
    notes = _cache_notes(repositories)
    if needed and not vocabulary.reads_text:
        raise PathsumError(" ".join([_absence(repositories[0]), *notes]))
    return vocabulary, notes


def live_tokens(tokenizer: Any, config: Mapping[str, Any], rows: int) -> Vocabulary:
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
    return _subwords(Tokenizer.from_str(backend.to_str()), settings, config, rows)


def _from_files(
    home: Repository, files: Mapping[str, Path], config: Mapping[str, Any], rows: int
) -> Vocabulary:
    if "tokenizer.json" not in files:
        return _through_transformers(home, files, config, rows)
    settings, tokenizer = _settings(files), _whole(files["tokenizer.json"])
    name = _class_of(settings, config)
    if name == "Qwen2Tokenizer":
        settings.setdefault("bos_token", None)
    if config.get("model_type") not in _CLASS_IGNORED:
        _set_prefix_space(tokenizer, name, settings)
    # The older list of added tokens is worth a request only if the model has rows for more.
    could_add = "added_tokens_decoder" not in settings and tokenizer.get_vocab_size() < rows
    if could_add and home.has("added_tokens.json", optional=True):
        files = {**files, "added_tokens.json": home.file("added_tokens.json")}
    _add_tokens(tokenizer, files, settings)
    return _subwords(tokenizer, settings, config, rows)


def _through_transformers(
    home: Repository, files: Mapping[str, Path], config: Mapping[str, Any], rows: int
) -> Vocabulary:
    """From vocab.json with merges.txt, or from tokenizer.model."""
    job = f"{home} has no tokenizer.json, so reading its tokenizer"
    need_extra("transformers", "transformers", job)
    if "tokenizer.model" in files:
        need_extra("sentencepiece", "transformers", job)
        need_extra("google.protobuf", "transformers", job)
    import transformers

    own_config = read_json(files["config.json"]) if "config.json" in files else config
    name = _class_of(_settings(files), own_config)
    # In some families AutoTokenizer passes over the class that is named, and then cannot read these.
    is_known = "vocab.json" in files and name in _BYTE_LEVEL
    reader = getattr(transformers, f"{name}Fast" if is_known else "AutoTokenizer")
    folder = next(iter(files.values())).parent
    try:
        if "merges.txt" in files and not files["merges.txt"].stat().st_size:
            raise ValueError("merges.txt is empty")
        theirs = reader.from_pretrained(folder, trust_remote_code=False)
        if is_known:
            _spell_plainly(theirs.backend_tokenizer)
        vocabulary = live_tokens(theirs, config, rows)
        # A class that does not suit the files may still read them, and then drop text.
        if vocabulary.text(vocabulary.encode(_PROBE)).strip() != _PROBE:
            raise ValueError(f"as a {type(theirs).__name__}, it does not give {_PROBE!r} back")
    except Exception as error:  # tokenizers raises the bare class.
        cause = " ".join(str(error).split())[:200]
        raise PathsumError(
            f"{home} has no tokenizer.json, and transformers cannot read its tokenizer ({cause}). "
            "Restore its files from the model's source, or give another tokenizer to pathsum.load. "
            "A tokenizer's own code is never run."
        ) from None
    return vocabulary


def _spell_plainly(tokenizer: Tokenizer) -> None:
    """Stored runs hash a tokenizer, and each release of transformers spells the same one its way."""
    if not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer])
    tokenizer.model.continuing_subword_prefix = tokenizer.model.end_of_word_suffix = None
    added, tokenizer.post_processor = tokenizer.encode(""), None
    if added.ids:
        bos = {"id": "BOS", "ids": added.ids[:1], "tokens": added.tokens[:1]}
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[bos])


def _class_of(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """The class that the tokenizer's settings name, or the model's config, or its family."""
    if named := settings.get("tokenizer_class") or config.get("tokenizer_class"):
        return str(named).removesuffix("Fast")
    family = config.get("model_type")
    return next((name for name, families in _BYTE_LEVEL.items() if family in families), None)


def _absence(repository: Repository) -> str:
    held = ", ".join(sorted(repository.names)[:8]) or "no files"
    return (
        f"{repository} has no tokenizer.json, no vocab.json with merges.txt, and no tokenizer.model. "
        f"It has {held}."
    )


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
        if name in _BYTE_LEVEL and prefix is not None:
            tokenizer.pre_tokenizer.add_prefix_space = bool(prefix)
    # Some byte-level tokenizers name Llama's class too, and have no such mark for a space.
    elif name == "LlamaTokenizer" and tokenizer.token_to_id("\u2581") is not None:
        # Older files do it in the normalizer, which puts one after every special token too.
        where = "always" if settings.get("legacy") else "first"
        scheme = where if prefix is None or prefix else "never"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_tokens(
    tokenizer: Tokenizer, files: Mapping[str, Path], settings: Mapping[str, Any]
) -> None:
    """First those that are listed with ids, and then any other special token, as transformers does.

    A token that is there already is left alone, as stored runs hash the tokenizer.
    """
    held = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    try:
        special = _special_tokens(settings)
        if "added_tokens_decoder" in settings:
            listed = settings["added_tokens_decoder"].items()
            added = {int(index): _token(token, special=False) for index, token in listed}
        else:
            ids = read_json(files["added_tokens.json"]) if "added_tokens.json" in files else {}
            known = special | held
            added = {int(index): known.get(text, AddedToken(text)) for text, index in ids.items()}
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise PathsumError(
            f"The added and special tokens in {next(iter(files.values())).parent} are not as "
            "transformers writes them. Restore the tokenizer's files from the model's source."
        ) from None

    def matching(token: AddedToken) -> tuple[bool, ...]:
        normalized = token.normalized and tokenizer.normalizer is not None
        return token.single_word, token.lstrip, token.rstrip, normalized

    tokenizer.add_tokens(
        [
            token
            for _, token in sorted(added.items())
            if token.content not in held or matching(held[token.content]) != matching(token)
        ]
    )
    done = {*held, *(token.content for token in added.values())}
    tokenizer.add_tokens([token for text, token in special.items() if text not in done])


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    roles = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    named = [settings.get(f"{role}_token") for role in roles]
    # A model may have roles of its own, such as image_token.
    own = (token for key, token in settings.items() if key.endswith("_token"))
    named += [token for token in own if isinstance(token, str)]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    tokens = [_token(token, special=True) for token in named if token]
    return {token.content: token for token in tokens}


def _token(token: str | Mapping[str, Any], *, special: bool) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=special, normalized=not special)
    flags = {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token["content"], **{"special": special} | flags)


def end_tokens(settings: Sequence[Mapping[str, Any]], vocabulary: Vocabulary) -> frozenset[int]:
    """As in transformers, from the generation config, or else from the model's config.

    A chat's turn also ends at the tokenizer's own end token, which some models' files leave out.
    """
    named = next((ids for each in settings if (ids := _configured(each, "eos")) is not None), None)
    ends = named if isinstance(named, list) else [named]
    if vocabulary.template or named is None:
        ends = [*ends, vocabulary.eos]
    return frozenset(token for token in ends if type(token) is int)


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
    vocabulary.eos = _within(eos, vocabulary.size)
    ends_texts = bos in (eos if isinstance(eos, list) else [eos])
    by_transformer_lens = config.get("model_type") is None and "d_model" in config
    customary = by_transformer_lens or (ends_texts and not settings.get("chat_template"))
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
