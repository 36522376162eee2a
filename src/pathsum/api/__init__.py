"""The public classes and functions. They check their arguments and leave the work to the rest."""

import inspect
import sys

from pathsum.api.expansion import AnswerExpansion, Expansion
from pathsum.api.model import Model, from_matrices, load
from pathsum.model.torch_settings import shield, shielded
from pathsum.questions.result import Result, Row
from pathsum.questions.runs import open_run
from pathsum.weights.low_rank import LowRank

__all__ = [
    "AnswerExpansion",
    "Expansion",
    "LowRank",
    "Model",
    "Result",
    "Row",
    "from_matrices",
    "load",
    "open_run",
]


def _shield_what_is_public() -> None:
    """Whatever is listed above is kept from the caller's torch settings. A row computes nothing."""
    for name in __all__:
        public = globals()[name]
        if inspect.isfunction(public):
            globals()[name] = shielded(public)
            # pickle looks for a function in the module that defines it.
            setattr(sys.modules[public.__module__], name, globals()[name])
        elif public is not Row:
            shield(public)


_shield_what_is_public()
