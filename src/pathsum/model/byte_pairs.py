"""A tokenizer from vocab.json and merges.txt, and the tokens that are added to any tokenizer.

Those two files do not say how text is cut before merging, or which tokens were added. The first
belongs to the tokenizer's class in transformers, and the second is in the files beside them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from pathsum.errors import PathsumError
from pathsum.model.config import read_json

_END = "<|endoftext|>"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Kind:
    """What a class of transformers does with the two files."""

    tokens: Mapping[str, str | None]  # its special tokens, unless the settings give others
    model_types: tuple[str | None, ...] = ()  # those that use it when no class is named
    composes: bool = False  # whether text is put in Unicode's form NFC
    words: str | None = None  # a pattern for the pieces that are merged, if not GPT-2's


_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
# The patterns and the defaults are those of transformers 4.57 and 5.
KINDS = {
    "GPT2Tokenizer": Kind(_GPT2_TOKENS, ("gpt2", "gpt_neo", "gptj", "opt", "phi", None)),
    "CodeGenTokenizer": Kind(_GPT2_TOKENS),
    "GPTNeoXTokenizer": Kind(
        _GPT2_TOKENS | {"pad_token": "<|padding|>"}, ("gpt_neox", "olmo", "olmoe"), composes=True
    ),
    "Qwen2Tokenizer": Kind(
        {"bos_token": None, "eos_token": _END, "unk_token": _END, "pad_token": _END},
        ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        composes=True,
        words=r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
}


def class_of(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """The class that the tokenizer's settings name, or the model's config, or its family."""
    if named := settings.get("tokenizer_class") or config.get("tokenizer_class"):
        return str(named).removesuffix("Fast")
    family = config.get("model_type")
    return next((name for name, kind in KINDS.items() if family in kind.model_types), None)


def read_byte_pairs(
    files: Mapping[str, Path], settings: Mapping[str, Any], kind: Kind
) -> Tokenizer:
    try:
        vocabulary = read_json(files["vocab.json"])
        lines = files["merges.txt"].read_text("utf-8-sig").split("\n")
        pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
        if not pairs:
            raise ValueError("there are no merges")
        tokenizer = Tokenizer(models.BPE(vocabulary, [(left, right) for left, right in pairs]))
    except PathsumError:
        raise
    except Exception as error:  # tokenizers raises the bare class.
        cause = str(error).partition("\n")[0][:120]
        raise PathsumError(
            f"{files['vocab.json']} and merges.txt cannot be read as a tokenizer "
            f"({cause}). Restore them from the model's source."
        ) from None
    if kind.composes:
        tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(kind.words), "isolated")] if kind.words else []
    as_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=not kind.words
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    settings = {**kind.tokens, **settings}
    for index, text in add_tokens(tokenizer, files, settings).items():
        if tokenizer.token_to_id(text) != index:
            raise PathsumError(
                f"The tokenizer in {files['vocab.json'].parent} gives the added token {text[:80]!r} "
                f"the id {index}, but the tokens before it make that {tokenizer.token_to_id(text)}. "
                "Restore its files from the model's source."
            )
    if settings.get("add_bos_token") and settings["bos_token"]:
        bos = _token(settings["bos_token"], special=True).content
        tokenizer.post_processor = processors.TemplateProcessing(
            single="BOS $A",
            special_tokens=[{"id": "BOS", "ids": [tokenizer.token_to_id(bos)], "tokens": [bos]}],
        )
    return tokenizer


def add_tokens(
    tokenizer: Tokenizer, files: Mapping[str, Path], settings: Mapping[str, Any]
) -> dict[int, str]:
    """First those that are listed with ids, and then any other special token, as transformers does.

    It gives that list. A token that is there already is left alone, as stored runs hash the tokenizer.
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
    return {index: token.content for index, token in added.items()}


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
