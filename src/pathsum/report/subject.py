"""What is being explained, and the lines and facts that every answer about it shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.targets import Target
from pathsum.model.loading import Loaded
from pathsum.model.transformer import Trace
from pathsum.paths import meaning
from pathsum.paths.automaton import Automaton, compile_pattern
from pathsum.paths.parser import parse
from pathsum.paths.patterns import EVERYTHING
from pathsum.paths.sums import path_count, path_sum
from pathsum.report.blocks import Block, Cell, Figure, Line, note
from pathsum.report.result import Result, Row
from pathsum.text import quote

_VIEWS = {
    "carry": "MLPs are part of the wire between heads (view carry)",
    "source": "each MLP's output is a source (view source)",
    "step": "MLPs are steps, like heads (view step)",
}
_TERMS_AT_ONCE = 256


@dataclass(frozen=True)
class Aim:
    """A target in words, and how to set it on any run of the same length."""

    words: str
    on: Callable[[Trace], Target]
    reads_logits: bool = True
    of_logits: Callable[[Tensor], float] | None = None  # for a target that a softcap changes


@dataclass(frozen=True)
class Matching:
    """A compiled pattern. Its notes say why some or all of it matches nothing."""

    text: str
    automaton: Automaton
    count: int
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Subject:
    model: Loaded
    ids: tuple[int, ...]
    position: int
    aim: Aim
    run: FrozenRun
    notes: tuple[str, ...]
    # Bounds depend on the pattern, and not on k or the target, so one proof serves every later search.
    bounds: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def logits(self) -> Float[Tensor, "vocab"]:
        return self.run.trace.logits(slice(self.position, self.position + 1))[0]

    @cached_property
    def everything(self) -> Automaton:
        return compile_pattern(EVERYTHING, self.run)

    @cached_property
    def all_paths(self) -> float:
        return path_sum(self.run, self.everything)

    @cached_property
    def path_count(self) -> int:
        return path_count(self.run, self.everything)

    def matching(self, text: str) -> Matching:
        pattern = parse(text)
        automaton = compile_pattern(pattern, self.run)
        count, faults = path_count(self.run, automaton), tuple(meaning.faults(pattern, self.run))
        if faults and not count:
            raise PathsumError(faults[0])
        if not count:
            faults = (f"{pattern} matches no path here: no path meets all of its conditions.",)
        return Matching(text, automaton, count, faults)

    def aimed(self, aim: Aim, position: int) -> "Subject":
        """The same frozen run, with a target that is read no later."""
        run = self.run.aimed_at(aim.on(self.run.trace))
        bounds = self.bounds if run.stages == self.run.stages else {}
        return replace(self, position=position, aim=aim, run=run, bounds=bounds)

    def read_everywhere(self) -> "Subject":
        """For judging patterns whose paths may end at any position. Its target has no value."""
        run = self.run
        everywhere = run.index(range(run.length))
        target = Target(
            run.target.layer, everywhere, run.zeros(*run.trace.embeddings.shape), 0.0, 0.0
        )
        return replace(self, run=run.aimed_at(target), bounds={})

    def need_logits(self, job: str) -> None:
        if not self.aim.reads_logits:
            raise PathsumError(f"{job} needs the logits, but the target is {self.aim.words}.")

    def word(self, position: int) -> str:
        """The token at a position, as it is shown."""
        first = position == 0 and self.ids[0] == self.model.vocabulary.bos
        return "BOS" if first else quote(self.run.tokens[position])

    def predictions(self, logits: Float[Tensor, "vocab"], most: int) -> list[Row]:
        """The likeliest tokens, with their probabilities as values."""
        vocabulary = self.model.vocabulary
        top = logits.softmax(-1)[: vocabulary.size].topk(min(most, vocabulary.size))
        pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        return [Row(vocabulary.label(token), chance, id=token) for token, chance in pairs]

    def centred_logits(self, vectors: Float[Tensor, "term d"]) -> Float[Tensor, "term token"]:
        """What each vector in the final stream adds to every real token's logit, less the mean."""
        trace = self.run.trace
        normed = trace.final_norm.forward(vectors, slice(self.position, self.position + 1))
        logits = trace.weights.unembed.forward(normed)
        return (logits - logits.mean(-1, keepdim=True))[:, : self.model.vocabulary.size]

    def pushes(self, vectors: Float[Tensor, "term d"], most: int) -> list[list[Row]]:
        """The tokens that each vector pushes up most."""
        label, found = self.model.vocabulary.label, []
        for some in vectors.split(_TERMS_AT_ONCE):
            logits = self.centred_logits(some)
            top = torch.topk(logits, min(most, logits.shape[1]))
            for tokens, values in zip(top.indices.tolist(), top.values.tolist(), strict=True):
                pairs = zip(tokens, values, strict=True)
                found.append([Row(label(t), value, id=t) for t, value in pairs if value > 0])
        return found

    def facts(self, listed: Callable[[], float], notes: Sequence[str] = ()) -> dict[str, Any]:
        """`listed` gives the sum of the paths that are in the rows."""
        target, capped = self.run.target, self.aim.of_logits
        return {
            **self.setting(notes),
            "position": self.position,
            "target": self.aim.words,
            "prediction": lambda: self.predictions(self.logits, 1)[0],
            "total": target.total,
            **({"capped": lambda: capped(self.logits)} if capped else {}),
            "constant": target.constant,
            "rest": lambda: self.all_paths - listed(),
            "error": lambda: target.total - target.constant - self.all_paths,
        }

    def setting(self, notes: Sequence[str] = ()) -> dict[str, Any]:
        shared = about(self.model, [*self.notes, *notes])
        return shared | {"tokens": list(self.run.tokens), "mlp": self.run.view}

    def opening(self, result: Result) -> Iterator[Block]:
        yield self.token_line()
        prediction = result.prediction
        yield Line(
            f"After {self.word(self.position)} at {self.position}, {self.model.name} predicts "
            f"{quote(prediction.name)} with probability {prediction.value:.3f} (measured)."
        )
        yield Line(f"Target: {self.aim.words}.")

    def token_line(self) -> Line:
        return Line([f"{index}:{quote(token)}" for index, token in enumerate(self.run.tokens)])

    def closing(self, result: Result) -> Iterator[Block]:
        has_mlps = any(self.run.trace.mlps)
        held = "attention patterns and norm divisors"
        if has_mlps:
            held = f"attention patterns, norm divisors and MLP gates; {_VIEWS[self.run.view]}"
        yield note(f"Path values are exact for this run. Held fixed: {held}.")
        yield from notes_of(result)


def about(model: Loaded, notes: Sequence[str] = ()) -> dict[str, Any]:
    return {"model": model.name, "revision": model.revision, "notes": [*model.notes, *notes]}


def notes_of(result: Result) -> Iterator[Block]:
    return (Line(f"Note: {text}") for text in result.notes)


def totals(result: Result, rest: str | None = None) -> list[list[Cell]]:
    """The last lines of a table whose first column is the value. `rest` says what is not listed."""
    lines: list[list[Cell]] = [
        [result.constant, "constant, on no path"],
        [result.total, "total (measured)"],
        [Figure(result.error, ".0e"), "error"],
    ]
    if hasattr(result, "capped"):
        lines[1][1] = "total, before the softcap (measured)"
        lines.append([result.capped, "after the softcap (measured)"])
    return lines if rest is None else [[result.rest, f"rest: {rest}"], *lines]


def tokens_of(rows: Sequence[Row]) -> str:
    return " ".join(quote(row.name) for row in rows)
