"""A vocabulary from a tokenizer's files, or from a tokenizer in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pathsum.errors import PathsumError
from pathsum.model.chat import ChatTemplate
from pathsum.model.config import read_json
from pathsum.model.tokens import Subwords, Vocabulary


def read_vocabulary(files: Mapping[str, Path], rows: int, bos: object) -> Vocabulary:
    """`rows` is the size of the embedding, and `bos` is the id in the model's config, if any."""
    if not files:
        return Vocabulary(rows, _within(bos, rows))
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= read_json(files[name]) if name in files else {}
    if "chat_template.jinja" in files:
        settings["chat_template"] = files["chat_template.jinja"].read_text("utf-8-sig", "replace")
    return _subwords(_read_tokenizer(files, settings), settings, rows, bos)


def live_vocabulary(tokenizer: Any, rows: int, bos: object) -> Vocabulary:
    """From a tokenizer of transformers or of tokenizers. It is copied, and never changed."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise PathsumError(
            f"A {type(tokenizer).__name__} is not a tokenizer that pathsum can read. Give a fast "
            "tokenizer from transformers, or a Tokenizer from tokenizers."
        )
    keys = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    settings = {key: getattr(tokenizer, key) for key in keys if hasattr(tokenizer, key)}
    return _subwords(Tokenizer.from_str(backend.to_str()), settings, rows, bos)


def _subwords(
    tokenizer: Tokenizer, settings: Mapping[str, Any], rows: int, bos: object
) -> Subwords:
    special = {key: text for key, value in settings.items() if (text := _content(value))}
    # A null here overrules the config, as some configs name a BOS that the model never saw.
    if "bos_token" in settings:
        bos = tokenizer.token_to_id(special.get("bos_token", ""))
    vocabulary = Subwords(tokenizer, rows, _within(bos, min(rows, tokenizer.get_vocab_size())))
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


def _read_tokenizer(files: Mapping[str, Path], settings: Mapping[str, Any]) -> Tokenizer:
    file = files.get("tokenizer.json") or files["vocab.json"]
    try:
        if "tokenizer.json" in files:
            return Tokenizer.from_str(file.read_text("utf-8-sig"))
        tokenizer = Tokenizer(models.BPE.from_file(str(file), str(files["merges.txt"])))
    except Exception as error:  # tokenizers raises the bare class.
        raise PathsumError(
            f"{file} cannot be read as a tokenizer ({error}). Restore it from the model's source."
        ) from None
    prefix = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    tokenizer.decoder = decoders.ByteLevel()
    named = [_content(value) for key, value in settings.items() if key.endswith("_token")]
    special = [name for name in [*named, "<|endoftext|>"] if name]
    tokenizer.add_special_tokens([s for s in special if tokenizer.token_to_id(s) is not None])
    return tokenizer


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
