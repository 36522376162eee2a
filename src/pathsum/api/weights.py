"""The questions that a model's weights answer with no prompt."""

from functools import partial
from itertools import pairwise

from pathsum.api import arguments
from pathsum.api.live import follow_changes
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.model.loading import Loaded
from pathsum.model.units import PORTS, Unit
from pathsum.questions.heads import SORTS, Composition, Heads
from pathsum.questions.tables import OwnEntries, TableChoice, TableEntries, Trigrams
from pathsum.weights.low_rank import LowRank
from pathsum.weights.tables import EMBEDDINGS, Tables, default_embedding

_TABLES = ("bigram", "ov", "qk", "trigram")


class FromWeights:
    """The part of `Model` that needs no run."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        follow_changes(cls)

    def __init__(self, loaded: Loaded) -> None:
        self._use(loaded)

    def _use(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._tables = Tables(loaded.weights, loaded.vocabulary.size)

    def _refresh(self) -> Loaded:
        if (current := self._loaded.current()) is not self._loaded:
            self._use(current)
        return current

    def matrix(
        self,
        kind: str,
        *heads: str,
        embedding: str | None = None,
        divisors: bool = True,
        distance: int | None = None,
    ) -> LowRank:
        """A table from tokens to tokens, as two factors.

        Args:
            kind: "bigram" (current token to next), "ov" (source to output) or "qk" (query to key).
            heads: Earliest first. Several make a virtual head's OV table, or the last head's QK
                table with keys that arrive by way of the others.
            embedding: "plain", or "effective" (after layer 0). By default it is effective if the
                model has MLPs and the token is read after layer 0.
            divisors: Divide each token as the first norm to read it would divide it alone.
            distance: Under rotary, how far the key is before the query. The default is 1.
        """
        check_choice("table", kind, _TABLES[:3])
        units = self._heads(kind, heads, embedding)
        if kind == "qk":
            turn = self._distance(units[-1], distance) or 0
            return self._tables.qk(units, embedding, divisors=divisors, distance=turn)
        if distance is not None:
            raise PathsumError("Only a QK table depends on distance. Leave it out.")
        if kind == "ov":
            return self._tables.ov(units, embedding, divisors=divisors)
        return self._tables.bigram(embedding, divisors=divisors)

    def table(
        self,
        kind: str,
        *heads: str,
        row: str | int | None = None,
        column: str | int | None = None,
        top: int = 20,
        smallest: bool = False,
        own: bool = False,
        embedding: str | None = None,
        divisors: bool = True,
        distance: int | None = None,
    ) -> TableEntries | OwnEntries | Trigrams:
        """The largest entries of a `matrix`: in all of it, or in one token's row or column.

        The kind "trigram" gives a head's skip-trigrams, of the source `row` or of the strongest
        sources. `own` says instead where each token's own entry ranks in its row.
        """
        model = self._loaded
        check_choice("table", kind, _TABLES)
        check_count("top", top, 100_000)
        units = self._heads(kind, heads, embedding)
        (i, notes), (j, more) = (arguments.one_token(model, token) for token in (row, column))
        not_for_trigrams = own or smallest or column is not None
        if (own and (row, column) != (None, None)) or (kind == "trigram" and not_for_trigrams):
            raise PathsumError(
                "`own` takes no row or column, and a trigram table takes only a row."
            )
        layer = units[0].layer if units else len(model.weights.blocks)
        embedding = embedding or default_embedding(model.weights, layer)
        turned = self._distance(units[-1], distance) if kind in ("qk", "trigram") else None
        choice = TableChoice(model, kind, units, embedding, divisors, turned, notes + more)
        matrix_of = partial(self.matrix, embedding=embedding, divisors=divisors)
        if kind == "trigram":
            qk, ov = matrix_of("qk", *heads, distance=distance), matrix_of("ov", *heads)
            return Trigrams(choice, qk, ov, i, min(top, 1000))
        matrix = matrix_of(kind, *heads, distance=distance)
        if own:
            return OwnEntries(choice, matrix)
        return TableEntries(choice, matrix, i, j, top, smallest=smallest)

    def compose(
        self, head: str | None = None, *, kind: str | None = None, top: int | None = None
    ) -> Composition:
        """Composition scores, largest first: of all pairs of heads or those with `head` in them.

        `kind` keeps to "Q", "K" or "V". Each row's `adjusted` has the random baseline taken off.
        """
        kinds = PORTS if kind is None else (str(kind).upper(),)
        check_choice("kind of composition", kinds[0], PORTS)
        arguments.check_top(top)
        if len(self._loaded.weights.blocks) < 2:
            raise PathsumError("Heads compose across layers, and this model has fewer than two.")
        unit = None if head is None else arguments.head(self._loaded, head)
        return Composition(self._loaded, unit, kinds, top)

    def heads(self, sort: str = "induction", *, top: int | None = None, seed: int = 0) -> Heads:
        """Scores of every head, sorted by one of them.

        "induction", "previous" and "duplicate" are where it looks in repeated random tokens.
        "copying" and "own_rank" are how far its weights favour the token that it reads.
        """
        check_choice("column to sort by", sort, SORTS)
        check_count("seed", seed, 2**32, least=0)
        arguments.check_top(top)
        return Heads(self._loaded, sort, top, seed)

    def _heads(self, kind: str, heads: tuple[str, ...], embedding: str | None) -> list[Unit]:
        if embedding is not None:
            check_choice("embedding", embedding, EMBEDDINGS)
        units = [unit for text in heads for unit in arguments.heads(self._loaded, text)]
        least, most = {"bigram": (0, 0), "trigram": (1, 1)}.get(kind, (1, len(units)))
        if not least <= len(units) <= most:
            wanted = {"bigram": "no head", "trigram": "one head"}.get(kind, "one head or more")
            raise PathsumError(f"The {kind} table takes {wanted}, but {len(units)} were given.")
        for earlier, later in pairwise(units):
            if earlier.layer >= later.layer:
                raise PathsumError(
                    f"{later} cannot read {earlier}. Give heads from earlier to later."
                )
        return units

    def _distance(self, head: Unit, distance: int | None) -> int | None:
        weights = self._loaded.weights
        if weights.attention(head.layer).rotary:
            distance = 1 if distance is None else distance
            check_count("distance", distance, weights.context - 1, least=0)
        elif distance is not None:
            raise PathsumError(
                f"{head} has no rotary positions, so its QK table takes no distance."
            )
        return distance
