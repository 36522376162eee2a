"""From questions as a caller gives them to cases in token ids."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pathsum.api import arguments
from pathsum.api.contrasts import with_contrast
from pathsum.datasets.prompts import Prompts, listed_prompts, read_prompts
from pathsum.datasets.questions import Question
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.linearised.run import LinearRun, contrast, freeze
from pathsum.model.loading import Loaded

Many = str | os.PathLike[str] | Iterable[str | Sequence[int] | Mapping[str, Any]]


def read_many(prompts: Many, *, chat: bool) -> Prompts:
    if isinstance(prompts, os.PathLike):
        # A reply in a chat starts after the template's own line break, with no space.
        return read_prompts(Path(prompts), restore_spaces=not chat)
    if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):
        rows = prompts.to_dicts() if hasattr(prompts, "to_dicts") else prompts.to_dict("records")
        return listed_prompts({k: v for k, v in row.items() if v == v} for row in rows)
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return listed_prompts([prompts])
    items: list[Any] = arguments.plain(prompts) if hasattr(prompts, "tolist") else list(prompts)
    one_prompt = bool(items) and all(type(item) is int for item in items)
    return listed_prompts([items] if one_prompt else items)


def case_of(model: Loaded, question: Question) -> Case:
    vocabulary = model.vocabulary
    ids, notes = arguments.prompt_ids(model, question.prompt, bos=question.bos, chat=question.chat)

    def side(tokens: Any) -> tuple[int, ...]:
        if question.first_token:
            return tuple(vocabulary.pieces(tokens[0])[:1])
        found, more = ([], []) if tokens is None else arguments.token_ids(model, tokens)
        notes.extend(more)
        return tuple(found)

    direction = None
    if arguments.is_direction(question.target):
        direction = arguments.direction(model, question.target, question.layer)
    if direction is not None and question.versus is not None:
        raise PathsumError("A direction has no `versus`. Subtract the two directions instead.")
    if direction is not None and question.metric != "logit":
        raise PathsumError("A direction is read from the stream, so it takes no `metric=`.")
    if direction is None and question.layer is not None:
        raise PathsumError("`layer` goes with a direction as the target, and not with tokens.")
    target: tuple[int, ...] = ()
    weights = arguments.weighted(model, question.target)
    if weights:
        target = side(list(question.target))
    elif direction is None:
        target = side(question.target)
    if isinstance(question.versus, Mapping) or (weights and question.versus is not None):
        raise PathsumError(
            "Weights go in the target, with no `versus`. Give its tokens negative ones."
        )
    versus = side(question.versus)
    _check_sides(model, target, versus)
    case = Case(
        tuple(ids),
        tuple(map(vocabulary.label, ids)),
        len(ids) - 1,
        target,
        versus,
        raw=question.raw,
        direction=direction,
        layer=question.layer,
        view=question.mlp,
        metric=question.metric,
        weights=tuple(weights.values()),
        has_bos=ids[0] == vocabulary.bos,
        line=question.line,
        places=question.places,
        notes=tuple(notes),
    )
    case = with_contrast(model, question, case)
    return replace(case, position=arguments.position(case, question.at))


def linear_run(model: Loaded, cases: Sequence[Case]) -> LinearRun:
    run = freeze(model, cases) if cases[0].contrast is None else contrast(model, cases)
    # A target that was left to the model's prediction is known only now.
    for case, target in zip(cases, run.readout.tokens, strict=True):
        _check_sides(model, target, case.versus)
    return run


def _check_sides(model: Loaded, target: Sequence[int], versus: Sequence[int]) -> None:
    if target and set(target) == set(versus):
        raise PathsumError(
            f"The target and versus are both {model.vocabulary.labels(target)}, so every path would be "
            "zero. Choose a different target or versus."
        )
