"""The public classes and functions. They check their arguments and leave the work to the rest."""

from pathsum.api.expansion import Expansion
from pathsum.api.model import Model, from_matrices, load
from pathsum.report.result import Result, Row

__all__ = ["Expansion", "Model", "Result", "Row", "from_matrices", "load"]
