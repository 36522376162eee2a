"""What a picture needs beside it to stand alone: its model, its prompts, its target and any pattern."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pathsum.draw.blocks import Line
from pathsum.questions.about import (
    AboutModel,
    AboutPrompt,
    AboutTarget,
    blocks_of,
    place,
    target_of,
)
from pathsum.questions.anatomy import Anatomy
from pathsum.questions.attention import AttentionMargin
from pathsum.questions.importance import Importance
from pathsum.questions.largest import Pieces
from pathsum.questions.patch import REVERSED
from pathsum.questions.result import Result
from pathsum.questions.swap import Swap
from pathsum.questions.unit import OneUnit
from pathsum.text import quote, visible

_LONGEST_PROMPT, _CHANGES = 240, 4
_QUOTED = r'"(?:\\.|[^"\\])*"'
_ABSOLUTE = r'(?<![^\s(])(?:/|[A-Za-z]:[/\\])(?:[^\s"/\\]+[/\\])*[^\s"/\\]+'
_VIEWS = {
    "carry": "MLPs included in each path's value",
    "source": "MLP outputs start paths",
    "step": "MLPs listed as steps",
}


def caption_of(result: Result) -> list[str]:
    """Lines in which nothing is invisible."""
    facts: Any = result
    lines = [_method(result)]
    if isinstance(result, AboutPrompt):
        lines += [*_one_prompt(result), *_subject(result)]
    elif hasattr(result, "first"):
        lines += _many_prompts(facts)
    else:
        # A result from the weights alone says what it is in its first line.
        texts = (block.text for block in blocks_of(result) if isinstance(block, Line))
        lines.append(next(text for text in texts if isinstance(text, str)))
    if pattern := getattr(result, "matching", None) or getattr(result, "_matching", None):
        lines.append(f"Only the paths that match: {pattern}")
    lines += [f"Dictionary: {each['name']}" for each in getattr(result, "dictionaries", ())]
    return [visible(without_folders(result, line)) for line in lines]


def without_folders(result: Result, text: str) -> str:
    """For what people share: an absolute path is cut to its last name. Quoted text is a prompt's."""
    # These are sought as they are, since only so can a path with a space in it be found.
    names = [each["name"] for each in getattr(result, "dictionaries", ())]
    names.append(getattr(result, "model", ""))
    known = sorted(filter(os.path.isabs, names), key=len, reverse=True)
    return re.sub(
        "|".join([_QUOTED, *map(re.escape, known), _ABSOLUTE]),
        lambda found: found[0] if found[0].startswith('"') else Path(found[0]).name,
        text,
    )


def _method(result: Result) -> str:
    words = [type(result).__name__]
    if isinstance(result, AboutModel):
        words = [result.model + (f" at {result.revision[:12]}" if result.revision else "")]
    if ablation := getattr(result, "ablation", None):
        words.append(f"ablation: {ablation}")
    elif view := getattr(result, "mlp", None):
        words.append("a contrast" if getattr(result, "contrast", None) else "a frozen run")
        if getattr(result, "_has_mlps", True):
            words.append(_VIEWS[view])
    return ", ".join(words)


def _one_prompt(result: AboutPrompt) -> Iterator[str]:
    between, bos = getattr(result, "_between", ""), result._words[0] == "BOS"

    def text(tokens: Sequence[str]) -> str:
        own = _clipped(between.join(tokens[bos : result._length]))
        return f"BOS + {own}" if bos else own

    yield f"Prompt: {text(result.tokens)}"
    if not isinstance(result, AboutTarget):
        return
    if result.contrast:
        yield f"Contrast: {text(result.contrast)}"
        if len(between.join(result.contrast)) > _LONGEST_PROMPT:  # The cut may have hidden them.
            changes = [f"{j}:{quote(result.contrast[j])}" for j in result._changed]
            more = " …" if len(changes) > _CHANGES else ""
            yield f"It differs at {' '.join(changes[:_CHANGES])}{more}"
    value = f"{result.total:+.3f}"
    if result.ends and result.metric != "kl":
        value = f"{result.ends[0]:+.3f} against {result.ends[1]:+.3f}, a difference of {value}"
    yield f"Target: {result.target}, read at position {result.position}: {value}"


def _subject(result: AboutPrompt) -> Iterator[str]:
    if isinstance(result, Anatomy):
        yield f"Path: {result.path}"
    elif isinstance(result, OneUnit):
        yield f"All paths through {result.unit}"
    elif isinstance(result, Swap):
        yield f"With {quote(result.swapped['new'])} at position {result.swapped['position']}"
    elif isinstance(result, AttentionMargin):
        looks = (
            f"{result.head} at {place(result, result.to)} prefers {place(result, result.source)}"
        )
        yield f"Target: how far {looks} to the other tokens (its margin): {result.total:+.3f}"
    elif isinstance(result, Importance):
        yield "Target: the loss on each next token of the prompt"
    elif isinstance(result, Pieces):
        yield f"Target: each token of the answer in turn, such as {result.results[0].target}"


def _many_prompts(result: Any) -> Iterator[str]:
    many, prompt = result.prompts > 1, _clipped(result.first["prompt"])
    yield (
        f"Mean of {result.prompts:,} prompts. The first: {prompt}" if many else f"Prompt: {prompt}"
    )
    if contrast := getattr(result, "contrast", None) or getattr(result, "_contrast", None):
        yield f"{'Its contrast' if many else 'Contrast'}: {_clipped(contrast)}"
    if getattr(result, "reverse", False):
        yield REVERSED
    yield f"{'Its target' if many else 'Target'}: {target_of(result.first, result.metric)}"


def _clipped(text: str) -> str:
    half = _LONGEST_PROMPT // 2
    return quote(text if len(text) <= _LONGEST_PROMPT else f"{text[:half]} … {text[-half:]}")
