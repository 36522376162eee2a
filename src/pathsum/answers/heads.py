"""Tables of heads: how they compose, and what each one does."""

from collections.abc import Sequence

from pathsum.answers.about import AboutModel
from pathsum.answers.result import Row
from pathsum.circuits.induction import INDUCTION_HEAD, SCORES, behaviour
from pathsum.linearised.units import Edge, Unit
from pathsum.model.attention import PORTS
from pathsum.model.loading import Loaded
from pathsum.weights.composition import baseline, composition
from pathsum.weights.copying import eigenvalue_scores, sampled_own_ranks

SORTS = (*SCORES, "copying", "own_rank", "name")


class CompositionRow(Row):
    kind: str
    earlier: str
    later: str
    adjusted: float
    _item: Edge


class Composition(AboutModel[CompositionRow]):
    def __init__(
        self, model: Loaded, head: Unit | None, ports: Sequence[str], top: int | None
    ) -> None:
        by_layers = composition(model.weights, head.layer if head else None)
        found = [
            (score, Edge(Unit("head", first, writer), Unit("head", second, reader, port)))
            for (first, second), scores in by_layers.items()
            for writer, by_port in enumerate(scores.tolist())
            for port in ports
            for reader, score in enumerate(by_port[PORTS.index(port)])
        ]
        if head:
            found = [(score, edge) for score, edge in found if head in (end.whole for end in edge)]
        chance, rows = baseline(model.weights), []
        for score, edge in sorted(found, key=lambda pair: -pair[0])[:top]:
            ends = {"earlier": str(edge.sender), "later": str(edge.receiver.whole)}
            port = edge.receiver.port
            rows.append(CompositionRow(edge, score, kind=port, **ends, adjusted=score - chance))
        super().__init__(model, rows)
        self.baseline = chance
        self._head, self._top, self._scored = head, top, len(found)


class HeadRow(Row):
    induction: float
    previous: float
    duplicate: float
    copying: float
    own_rank: float
    fed_by: str | None
    fed_margin: float | None


class Heads(AboutModel[HeadRow]):
    def __init__(self, model: Loaded, sort: str, top: int | None, seed: int) -> None:
        weights, tokens, seen = model.weights, model.vocabulary.size, behaviour(model, seed)
        copying, ranks = (
            eigenvalue_scores(weights, tokens),
            sampled_own_ranks(weights, tokens, seed),
        )
        rows = []
        for layer, scores in enumerate(seen.scores):
            for index, attention in enumerate(scores.T.tolist()):
                head = Unit("head", layer, index)
                feeder, margin = seen.feeders.get(head, (None, None))
                numbers = dict(zip(SCORES, attention, strict=True))
                numbers |= {"copying": copying[layer][index], "own_rank": ranks[layer][index]}
                fed = {"fed_by": feeder and str(feeder), "fed_margin": margin}
                rows.append(HeadRow(head, numbers.get(sort, attention[0]), **numbers, **fed))
        if sort != "name":
            rows.sort(key=lambda row: row.value, reverse=sort != "own_rank")
        super().__init__(model, rows[:top])
        self.sort = sort
        self.seed = seed
        self._top, self._scored = top, len(rows)
        self._period, self._least_induction = seen.period, INDUCTION_HEAD
