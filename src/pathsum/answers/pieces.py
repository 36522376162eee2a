"""One question, asked of each token of a longer answer."""

from collections.abc import Sequence

from pathsum.answers.about import AboutPrompt, AboutTarget
from pathsum.answers.result import Row


class PieceRow(Row):
    position: int


class Pieces(AboutPrompt[PieceRow]):
    """A row for each token, whose value is its total, and under `results` each one's own answer."""

    def __init__(self, results: Sequence[AboutTarget]) -> None:
        rows = [
            PieceRow(r.tokens[r.position + 1], r.total, position=r.position + 1) for r in results
        ]
        super().__init__(results[0]._paths.run, rows)
        self.notes = results[0].notes
        self.total = sum(row.value for row in rows)
        self.results = list(results)
