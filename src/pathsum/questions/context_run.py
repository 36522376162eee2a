"""An answer with its context and without: each piece's share, and what removing pieces really costs."""

import math
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.asking.contexts import Context
from pathsum.asking.pieces import cut, owners, without
from pathsum.asking.stretches import with_answer
from pathsum.linear.branches import Branch
from pathsum.linear.targets import exact
from pathsum.model.forward import Hooks, forward
from pathsum.model.tokens import spans_of
from pathsum.model.units import ROUTING, TOKEN, Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.stretches import cost_of_shares, read_straight_from, shares_of
from pathsum.progress import announce, track
from pathsum.questions.jobs import Job

# How many times likelier a context makes an answer that uses it, in nats: the whole, and also either
# one of its tokens or the average one.
LITTLE, _JUMP, _ON_AVERAGE = math.log(2), math.log(10), math.log(1.5)
_LARGE = 0.1  # of the shares that it is compared with
_MOST_TOGETHER = 3


class Backup(TypedDict):
    """Pieces that cost far more when they are removed together than they do one at a time."""

    pieces: list[int]
    fall: float


class Traced(NamedTuple):
    """For some stretches of the answer."""

    values: Float[Tensor, "stretch piece"]
    routing: Float[Tensor, "stretch"] | None
    on_heads: dict[Branch, Tensor]


class ContextRun:
    """The run, and the removals that have been measured so far."""

    def __init__(self, job: Job, context: Context, ids: tuple[int, ...]) -> None:
        self.job, self.context, self.ids = job, context, ids
        self.run = job.run_one(context.model, with_answer(context.model, context.case, ids))
        self.paths = PathSet(self.run)
        self.texts = self.run.model.vocabulary.texts(self.ids)
        self._removed: dict[frozenset[int], Float[Tensor, "token"]] = {}

    @cached_property
    def ends(self) -> Float[Tensor, "2 token"]:
        """Each of the answer's tokens' log-probability, with the context and without."""
        return self._log_probabilities(self.run.trace.end.output[:, 0, self.run.case.reads])

    def used(self, stretch: range) -> bool:
        """Its own words are a little likelier after any context, and in a long reply that adds up."""
        gains = (self.ends[0] - self.ends[1])[stretch.start : stretch.stop]
        return bool(gains.sum() >= LITTLE and (gains.max() >= _JUMP or gains.mean() >= _ON_AVERAGE))

    def falls(self, removed: Collection[int]) -> Float[Tensor, "token"]:
        if (key := frozenset(removed)) not in self._removed:
            model, before = self.run.model, self.context.without(key)
            normed = forward(model.weights, model.embed([[*before, *self.ids]]), Hooks())
            self._removed[key] = self._log_probabilities(normed[0, len(before) - 1 : -1])
        return self.ends[0] - self._removed[key]

    def fall(self, *removed: int) -> float:
        return float(self.falls(removed).sum())

    def known_falls(self) -> dict[int, Float[Tensor, "token"]]:
        """For the pieces that have been removed alone."""
        return {min(key): self.falls(key) for key in self._removed if len(key) == 1}

    def trace(self, stretches: Sequence[range]) -> Traced:
        work = f"Following {len(stretches):,} stretches of the answer back"
        announce(work, cost_of_shares(self.run, len(stretches)).seconds)
        by_source, on_heads = shares_of(self.paths, stretches)
        values = torch.stack([by_source[TOKEN][:, own].sum(1) for own in self.context.positions], 1)
        routing = by_source.get(ROUTING)
        return Traced(values, None if routing is None else routing.sum(1), on_heads)

    def shares_without(self, removed: Collection[int]) -> list[float] | None:
        """Each piece's share when some are gone, unless nothing is left."""
        pieces = without(self.context.pieces, removed)
        if not any(piece.text.strip() for piece in pieces):
            return None
        shorter = ContextRun(
            self.job, Context(self.context.model, self.job.question, pieces), self.ids
        )
        return shorter.trace([range(len(self.ids))]).values[0].tolist()

    def heads(self, traced: Traced, most: int) -> dict[int, dict[Unit, list[float]]]:
        """For the pieces that give any stretch most: what each head brought to each stretch."""
        positions = self.context.positions
        ranked = traced.values.abs().amax(0).argsort(descending=True, stable=True).tolist()
        chosen = [n for n in ranked if positions[n]][:most]
        spans = [range(positions[n][0], positions[n][-1] + 1) for n in chosen]
        by_head = read_straight_from(self.run, spans, traced.on_heads)
        return {
            piece: {head: x[:, column].tolist() for head, x in by_head.items()}
            for column, piece in enumerate(chosen)
        }

    def span(self, piece: int) -> str | None:
        own = self.context.positions[piece]
        return f"@{own[0]}..{own[-1]}" if own else None

    def pattern(self, piece: int, head: object) -> str:
        """What `sum` takes to give a head's part of a piece's share."""
        span, reads = self.span(piece), self.run.case.reads
        return f"input{span} > head{span}{{0,}} > {head}@{reads[0]}..{reads[-1]} > ..."

    def sentences(self) -> list[range]:
        whole = "".join(self.texts)
        owned = owners(cut(whole, "sentences"), spans_of(self.texts))
        return _runs([n == 0 or owned[n] != owned[n - 1] for n in range(len(owned))])

    def words(self) -> list[range]:
        """A word takes its punctuation with it. Some scripts have no spaces, and go by token."""
        firsts, texts = {each.start for each in self.sentences()}, self.texts

        def begins(n: int) -> bool:
            last = texts[n - 1][-1:]
            ends = last.isspace() or (last != "" and unicodedata.east_asian_width(last) == "W")
            return n in firsts or (last != "" and (ends or texts[n][:1].isspace()))

        return _runs(list(map(begins, range(len(texts)))))

    def _log_probabilities(self, normed: Float[Tensor, "*runs token d"]) -> Tensor:
        log_p = self.run.model.weights.logits(normed).log_softmax(-1)
        return exact(log_p[..., list(range(len(self.ids))), list(self.ids)])


def _runs(begins: Sequence[bool]) -> list[range]:
    starts = [n for n, is_first in enumerate(begins) if is_first]
    return [range(*ends) for ends in pairwise([*starts, len(begins)])]


def checked(run: ContextRun, shares: Sequence[float], count: int) -> list[Backup]:
    """Remove each of the largest pieces. One that is missed less than its share may have a stand-in."""
    largest = sorted(range(len(shares)), key=lambda n: -shares[n])[:count]
    used, backups = run.used(range(len(run.ids))), list[Backup]()
    for piece in track(largest, "Removing sources"):
        is_spare = shares[piece] > max(run.fall(piece), _JUMP, _LARGE * sum(shares))
        if used and is_spare and not any(piece in backup["pieces"] for backup in backups):
            backups += _backups(run, piece, shares)
    return backups


def _backups(run: ContextRun, piece: int, shares: Sequence[float]) -> Iterator[Backup]:
    """For a piece with a large share that is hardly missed. Whichever takes its share over goes too."""
    together = [piece]
    while len(together) < _MOST_TOGETHER and (now := run.shares_without(together)):
        gains = {n: now[n] - shares[n] for n in range(len(now)) if n not in together}
        heir = max(gains, key=gains.__getitem__)
        if gains[heir] < max(LITTLE, _LARGE * shares[together[-1]]):
            return
        together, shares = [*together, heir], now
        apart, joint = sum(max(run.fall(n), 0) for n in together), run.fall(*together)
        if joint - apart > max(_JUMP, apart):
            # The others may stand in only for each other.
            if all(joint - run.fall(*{*together} - {n}) > _JUMP for n in together):
                yield Backup(pieces=sorted(together), fall=joint)
            return
