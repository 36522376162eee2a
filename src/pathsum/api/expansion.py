"""One frozen run, and the questions that can be asked of it."""

from collections.abc import Collection

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.api import arguments
from pathsum.api.arguments import Prompt
from pathsum.circuits.attention import KEY, QUERY, SIDES, Look, strongest_source
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.model.transformer import HOLDS, forward
from pathsum.paths import meaning
from pathsum.paths.anatomy import route
from pathsum.paths.parser import parse
from pathsum.paths.search import MOST_PATHS
from pathsum.paths.splits import parse_keys
from pathsum.paths.tree import MOST_FAMILIES
from pathsum.report import largest
from pathsum.report.anatomy import path_result
from pathsum.report.attention import attention_result, margin_words
from pathsum.report.families import sum_result, tree_result
from pathsum.report.importance import importance_result
from pathsum.report.result import Result
from pathsum.report.splits import split_result
from pathsum.report.subject import Aim, Matching, Subject
from pathsum.report.swap import swap_result
from pathsum.report.terms import terms_result
from pathsum.report.view import MOST_RIBBONS, view_result
from pathsum.text import quote


class Expansion:
    """A target as a sum of paths: total = constant + all paths. Get one from `Model.expand`."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    @property
    def tokens(self) -> list[str]:
        return list(self._subject.run.tokens)

    @property
    def total(self) -> float:
        """The target's value in the ordinary forward pass."""
        return self._subject.run.target.total

    @property
    def constant(self) -> float:
        """The part of the total that is on no path."""
        return self._subject.run.target.constant

    @property
    def error(self) -> float:
        """The total, less the constant, less all paths summed through the frozen stages."""
        return self.total - self.constant - self._subject.all_paths

    def explain(
        self, top: int = 10, *, prove: bool | None = None, matching: str | None = None
    ) -> Result:
        """The prediction, what each source token adds, and the `top` largest paths."""
        check_count("top", top, MOST_PATHS)
        return largest.explain(self._subject, top, prove, self._matching(matching))

    def top(self, k: int = 20, *, prove: bool | None = None, matching: str | None = None) -> Result:
        """The k paths of largest absolute value, each with its token, position and bias parts.

        The values are exact. `prove` also proves that none larger was missed; by default that is
        done where it is cheap, and the result's `proven` says whether it was.
        """
        check_count("k", k, MOST_PATHS)
        return largest.top(self._subject, k, prove, self._matching(matching))

    def split(self, *by: str, matching: str | None = None, top: int | None = None) -> Result:
        """The target by one or two of: head, token, source, order, layer, through, path.

        `top` keeps only that many of the largest rows.
        """
        keys = parse_keys(by or ["head"])
        arguments.check_top(top)
        if keys == ("path",):
            return terms_result(self._subject, self._matching(matching), top)
        return split_result(self._subject, keys, self._matching(matching), top)

    def sum(self, *patterns: str) -> Result:
        """For each pattern: the exact sum of its paths, its share of all paths, and their number."""
        if not patterns:
            raise PathsumError('There is no pattern to sum. Give one, such as "... > L9H9".')
        return sum_result(self._subject, list(map(self._subject.matching, patterns)))

    def tree(self, top: int = 20) -> Result:
        """At most `top` disjoint families that add up to all paths, nested from the target back."""
        check_count("top", top, MOST_FAMILIES)
        return tree_result(self._subject, top)

    def view(self, top: int = 30) -> Result:
        """`explain` with the interactive page, which a notebook shows and `save` writes as .html."""
        check_count("top", top, MOST_RIBBONS)
        return view_result(self._subject, top)

    def path(self, path: str) -> Result:
        """One path or term, such as "input > L0H8 > L9H9", taken apart by source token."""
        return path_result(self._subject, route(parse(path), self._subject.run))

    def attention(
        self,
        head: str,
        *,
        to: int | str | None = None,
        source: int | str | None = None,
        top: int = 8,
    ) -> Result:
        """Why a head at `to` looked at `source`: by query-side writer, by key-side writer and by pair.

        Each is a position or a token. By default they are the position that is read, and the head's
        strongest source there other than BOS.
        """
        check_count("top", top, 100_000)
        return attention_result(self._subject, self._look(head, to, source), top)

    def query(
        self, head: str, *, to: int | str | None = None, source: int | str | None = None
    ) -> "Expansion":
        """The margin that `attention` explains, as a sum of the paths into the head's query."""
        return self._side(QUERY, self._look(head, to, source))

    def key(
        self, head: str, *, to: int | str | None = None, source: int | str | None = None
    ) -> "Expansion":
        """The margin that `attention` explains, as a sum of the paths into the head's keys."""
        return self._side(KEY, self._look(head, to, source))

    def swap(self, old: int | str, new: int | str, *, top: int = 5) -> Result:
        """Put the token `new` in place of `old`, a position or a token, both frozen and for real."""
        subject = self._subject
        subject.need_logits("A swap")
        check_count("top", top, 100)
        position = self._position(old)
        token = subject.model.vocabulary.token(new, "a replacement")
        if token == subject.ids[position] or position > subject.position:
            raise PathsumError(
                f"That swap changes nothing at position {subject.position}. Give a different "
                "token, at that position or before it."
            )
        return swap_result(subject, position, token, top)

    def importance(self, *patterns: str) -> Result:
        """The loss on the prompt with only a pattern's paths kept, or else those up to each order."""
        subject = self._subject
        subject.need_logits("A loss")
        everywhere = subject.read_everywhere()
        return importance_result(subject, list(map(everywhere.matching, patterns)))

    def frozen(
        self, inputs: Prompt, *, hold: Collection[str] = HOLDS
    ) -> Float[Tensor, "pos vocab"]:
        """The logits for other tokens or embeddings of the same length, with parts of this run held.

        `hold` is any of "patterns", "divisors" and "gates". With all three, the logits are an affine
        function of the embeddings. With none, this is the real model.
        """
        subject, weights = self._subject, self._subject.model.weights
        hold = [hold] if isinstance(hold, str) else list(hold)
        for kind in hold:
            check_choice("thing to hold", kind, HOLDS)
        if arguments.is_direction(inputs):
            embeddings = torch.as_tensor(
                inputs, dtype=weights.dtype, device=weights.device
            ).detach()
        else:
            bos = subject.ids[0] == subject.model.vocabulary.bos
            embeddings = weights.embed_tokens(
                arguments.prompt_ids(subject.model, inputs, bos=bos)[0]
            )
        if embeddings.shape != subject.run.trace.embeddings.shape:
            raise PathsumError(
                f"The input's embeddings have shape {list(embeddings.shape)}, but the frozen run is "
                f"{len(subject.ids)} tokens of width {weights.width}. Give an input of that length."
            )
        trace = forward(weights, embeddings, subject.run.trace, hold)
        return trace.logits(slice(None), cap=subject.run.trace if "gates" in hold else None)

    def __repr__(self) -> str:
        subject = self._subject
        return (
            f"<pathsum.Expansion of {subject.aim.words} at {subject.position}: {self.total:+.3f}>"
        )

    def _look(self, name: str, to: int | str | None, source: int | str | None) -> Look:
        subject = self._subject
        head = arguments.head(subject.model, name)
        if head.layer > subject.run.target.layer:
            raise PathsumError(
                f"{head} comes after {subject.aim.words}. Ask about an earlier head."
            )
        trace = subject.run.trace.attention[head.layer]
        to = subject.position if to is None else self._position(to)
        if source is None:
            source = strongest_source(trace, head, to, skip_first=subject.word(0) == "BOS")
        return Look(trace, head, to, self._position(source))

    def _side(self, side: int, look: Look) -> "Expansion":
        words = f"{margin_words(self._subject, look)}, on the {SIDES[side]} side"
        capped = (lambda _: look.capped_margin) if look.trace.weights.softcap else None
        aim = Aim(words, lambda _: look.target(side), reads_logits=False, of_logits=capped)
        return Expansion(self._subject.aimed(aim, look.to))

    def _matching(self, pattern: str | None) -> Matching | None:
        return None if pattern is None else self._subject.matching(pattern)

    def _position(self, where: int | str) -> int:
        tokens = self._subject.run.tokens
        if not isinstance(where, str):
            return meaning.position_index(where, len(tokens))
        first, *others = sorted(meaning.positions(where, tokens))
        if others:
            places = ", ".join(map(str, (first, *others[:9])))
            raise PathsumError(f"{quote(where)} is at positions {places}. Give one of those.")
        return first
