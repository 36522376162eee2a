"""A model's config.json, read so that no setting goes unnoticed.

A misread setting would still give paths that add up, but to the wrong model. So a family reads
or refuses, by name, each key that transformers' class for it acts on. A key left over is one that
transformers ignores. It is ignored here too, and `info` names it.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pathsum.errors import PathsumError
from pathsum.files import decoded
from pathsum.text import some_of

# Bookkeeping, and settings for training or generation. None changes a forward pass.
_HARMLESS = re.compile(
    r"""_.* | .*_version | .*drop(out)?(_prob|_rate)? | .*_token_ids? | (torch_)?dtype | unsloth_.*
    | architectures | model_type | use_cache | cache_implementation | initializer_range
    | gradient_checkpointing | id2label | label2id | num_labels | problem_type | finetuning_task
    | task_specific_params | transformers\.js_config | tokenizer_class | name_or_path | prefix
    | output_(attentions|hidden_states|past|scores) | return_dict(_in_generate)? | torchscript
    | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | attn_implementation | is_decoder
    | do_sample | temperature | top_[kp] | typical_p | (max|min)_length | num_beam(s|_groups)
    | early_stopping | .*_penalty | (encoder_)?no_repeat_ngram_size | num_return_sequences
    | remove_invalid_values | (begin_)?suppress_tokens | bad_words_ids | tokenizer_name""",
    re.VERBOSE,
)
# What transformers acts on whatever the family, with the values that leave a plain decoder.
_IN_ANY_FAMILY: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "tie_encoder_decoder": (False,),
    "pruned_heads": ({},),
    "per_layer_config": ({},),
    # These name another config, or other weights, to be read instead.
    "text_config": (),
    "configuration_files": (),
    "transformers_weights": (),
}
# The release whose classes the families were checked against, key by key.
_TRANSFORMERS = "transformers 5.27"
_MOST_NAMED = 8
_LARGEST_JSON = 1 << 26
_LARGEST_NUMBER = 1e38  # float32 holds little more


def read_json(path: Path, advice: str = "Restore it from the model's source.") -> dict[str, Any]:
    """A JSON object from a file, in any Unicode encoding."""
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError("it is over 64 MB")
        values = json.loads(decoded(path.read_bytes(), path))
        if not isinstance(values, dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PathsumError(f"{path} cannot be read: {cause}. {advice}") from None
    return values


class Config:
    """Typed access to settings. Each getter takes the spellings of one key, and maybe a default."""

    def __init__(self, values: Mapping[str, Any], where: str = "config.json") -> None:
        self.values = dict(values)
        self.where = where
        self.notes: list[str] = []  # what the user should know about how it was read
        self.unused_keys: list[str] = []  # notes on keys that change nothing
        self._seen: set[str] = set()

    def assume(self, **defaults: object) -> None:
        """A family's defaults for absent keys. A stored null stays null."""
        self.values = defaults | self.values
        self._seen.update(defaults)

    def fill(self, **defaults: object) -> None:
        """A family's defaults for keys that are absent or null."""
        for key, default in defaults.items():
            if self.get(key) is None:
                self.values[key] = default

    def alias(self, **spellings: str) -> None:
        """A family's own name for each key. The key itself wins if both are there."""
        for key, spelling in spellings.items():
            if (value := self.get(key, spelling)) is not None:
                self.values[key] = value

    def implied(self, **values: object) -> None:
        """Keys that the family ignores. One that says what is done anyway needs no note."""
        self._seen.update(key for key, value in values.items() if self.values.get(key) == value)

    def size(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = 1 << 30
    ) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and least <= value <= most

        return self._checked(keys, default, valid, f"a whole number from {least} to {most:,}")

    def items(self, key: str, length: int | None, kind: type) -> list[Any]:
        """A list of this length, or else of any length and maybe absent. Floats must be positive."""

        def valid(value: Any) -> bool:
            if type(value) not in (list, tuple) or len(value) != (length or len(value)):
                return False
            if kind is float:
                return all(type(item) in (int, float) and item > 0 for item in value)
            return all(isinstance(item, kind) for item in value)

        rule = f"a list of {length or 'some'} values of type {kind.__name__}"
        return list(self._checked((key,), None if length else [], valid, rule))

    def number(self, *keys: str, default: float | None = None, zero: bool = False) -> float:
        def valid(value: Any) -> bool:
            if type(value) not in (int, float):
                return False
            return 0 < value <= _LARGEST_NUMBER or (zero and value == 0)

        rule = f"a positive number up to {_LARGEST_NUMBER:g}" + (", or zero" if zero else "")
        return float(self._checked(keys, default, valid, rule))

    def flag(self, *keys: str, default: bool) -> bool:
        return self._checked(keys, default, lambda value: type(value) is bool, "true or false")

    def text(self, *keys: str, default: str | None = None) -> str:
        return self._checked(keys, default, lambda value: type(value) is str, "a string")

    def section(self, *keys: str) -> "Config":
        values = self._checked(keys, {}, lambda value: type(value) is dict, "an object")
        name = next((key for key in keys if self.values.get(key) is not None), keys[0])
        section = Config(values, f"{name} in {self.where}")
        section.unused_keys = self.unused_keys
        return section

    def get(self, *keys: str) -> Any:
        """The first value that is present and not null."""
        self._seen.update(keys)
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def ignore(self, *keys: str) -> None:
        self._seen.update(keys)

    def only(self, key: str, *supported: object) -> None:
        """Refuse any value but these."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise self.unsupported(key, value)

    def unsupported(self, key: str, value: object) -> PathsumError:
        return PathsumError(
            f"{self.where} sets {key} to {_shown(value)}, which pathsum does not "
            "support, so the paths would not be this model's. Use a model without that option."
        )

    def finish(self) -> None:
        """Account for every setting that was neither read nor ignored."""
        stray = []
        for key, value in self.values.items():
            if key in self._seen or value is None:
                continue
            if key in _IN_ANY_FAMILY:
                self.only(key, *_IN_ANY_FAMILY[key])
            elif not _HARMLESS.fullmatch(key):
                stray.append(key)
        if stray:
            named = some_of([key[:60] for key in stray], _MOST_NAMED)
            self.unused_keys.append(
                f"{self.where} sets {named}, which pathsum ignores, as {_TRANSFORMERS} does in "
                "this family."
            )

    def _checked(
        self, keys: tuple[str, ...], default: Any, valid: Callable[[Any], bool], rule: str
    ) -> Any:
        value = self.get(*keys)
        if value is None and default is None:
            raise PathsumError(f"{self.where} has no {keys[0]}, which this model needs. Add it.")
        if value is not None and not valid(value):
            raise PathsumError(
                f"{self.where} sets {keys[0]} to {_shown(value)}, but it must be {rule}."
            )
        return default if value is None else value


def _shown(value: object) -> str:
    return json.dumps(value, default=str)[:80]
