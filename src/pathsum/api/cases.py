"""From prompts as a caller gives them to cases in token ids."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pathsum.api import arguments
from pathsum.circuits.batches import Case
from pathsum.datasets.prompts import Example, Prompts, listed_prompts, read_prompts
from pathsum.errors import PathsumError
from pathsum.model.loading import Loaded
from pathsum.paths.meaning import position_index
from pathsum.text import quote

Many = str | os.PathLike[str] | Iterable[str | Sequence[int] | Mapping[str, Any]]


@dataclass(frozen=True)
class Asking:
    """What applies to every prompt. A prompt's own target, versus or contrast comes first."""

    target: Any = None
    versus: Any = None
    contrast: Any = None
    at: int = -1
    raw: bool = False
    bos: bool = True
    chat: bool = False

    def read(self, prompts: Many) -> Prompts:
        if isinstance(prompts, os.PathLike):
            # A reply in a chat starts after the template's own line break, with no space.
            return read_prompts(Path(prompts), restore_spaces=not self.chat)
        if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):
            rows = (
                prompts.to_dicts() if hasattr(prompts, "to_dicts") else prompts.to_dict("records")
            )
            return listed_prompts({k: v for k, v in row.items() if v == v} for row in rows)
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            return listed_prompts([prompts])
        items: list[Any] = list(prompts)
        one_prompt = bool(items) and all(type(item) is int for item in items)
        return listed_prompts([items] if one_prompt else items)

    def case(self, model: Loaded, example: Example) -> Case:
        def ids_of(prompt: object) -> tuple[int, ...]:
            return tuple(arguments.prompt_ids(model, prompt, bos=self.bos, chat=self.chat)[0])

        def tokens_of(tokens: Any) -> tuple[int, ...]:
            if example.first_token:
                return tuple(model.vocabulary.pieces(tokens[0])[:1])
            return () if tokens is None else tuple(arguments.token_ids(model, tokens)[0])

        ids = ids_of(example.prompt)
        target, versus = (
            tokens_of(example.target or self.target),
            tokens_of(example.versus or self.versus),
        )
        if target and set(target) == set(versus):
            raise PathsumError(f"The target and versus are both {labels(model, target)}.")
        tokens = tuple(map(model.vocabulary.label, ids))
        return Case(
            example.line, ids, tokens, position_index(self.at, len(ids)), target, versus, self.raw
        )

    def contrasted(self, model: Loaded, example: Example) -> Case:
        case, contrast = self.case(model, example), example.contrast or self.contrast
        if contrast is None:
            return case
        ids = self.case(model, replace(example, prompt=contrast)).ids
        if len(ids) != len(case.ids):
            raise PathsumError(
                f"The contrast has {len(ids)} tokens and the prompt has {len(case.ids)}, but they "
                "must line up. Change words for others of as many tokens."
            )
        return replace(case, contrast=ids)


def labels(model: Loaded, tokens: Sequence[int]) -> str:
    """Ids are shown decoded, as those in a file may belong to another tokenizer."""
    shown = " ".join(quote(model.vocabulary.label(token)) for token in tokens[:5])
    return shown + f" and {len(tokens) - 5} more" * (len(tokens) > 5)
