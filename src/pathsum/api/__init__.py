"""The public classes and functions. They check their arguments and leave the work to the rest."""

from pathsum.api.expansion import Expansion
from pathsum.api.model import Model, from_matrices, load
from pathsum.report.result import Result, Row
from pathsum.weights.low_rank import LowRank

__all__ = ["Expansion", "LowRank", "Model", "Result", "Row", "from_matrices", "load"]
