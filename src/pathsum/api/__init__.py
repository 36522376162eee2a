"""The public classes and functions. They check their arguments and leave the work to the rest."""

from pathsum.answers.result import Result, Row
from pathsum.api.expansion import Expansion
from pathsum.api.model import Model, from_matrices, load
from pathsum.weights.low_rank import LowRank

__all__ = ["Expansion", "LowRank", "Model", "Result", "Row", "from_matrices", "load"]
