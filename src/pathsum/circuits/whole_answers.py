"""Experiments on whole answers. Each token is run as a case, and a row's cases are added up."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.circuits.experiment import Experiment, Spread
from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Ablation
from pathsum.linearised.cases import Case
from pathsum.model.loading import Loaded


class OnWholeAnswers(Experiment):
    """`steps` are the cases of each row's tokens. What it gives has one value for each row."""

    def __init__(
        self,
        model: Loaded,
        graph: Graph,
        steps: Sequence[Case],
        ablation: Ablation,
        spread: Spread | None = None,
    ) -> None:
        super().__init__(model, graph, steps, ablation, spread)
        rows = {line: row for row, line in enumerate(dict.fromkeys(self.lines))}
        self._row_of_step = torch.tensor([rows[line] for line in self.lines], device="cpu")
        self.lines = list(rows)

    def by_row(self, values: Float[Tensor, "*batch step"]) -> Float[Tensor, "*batch prompt"]:
        sums = values.new_zeros(*values.shape[:-1], len(self.lines))
        return sums.index_add(-1, self._row_of_step, values)
