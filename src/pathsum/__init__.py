"""A transformer's prediction as an exact sum of end-to-end paths.

>>> model = pathsum.load("gpt2")
>>> paths = model.expand("When Mary and John went to the store, John gave a drink to")
>>> paths.top(20)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pathsum.errors import PathsumError

if TYPE_CHECKING:
    from pathsum.api import (
        AnswerExpansion,
        Expansion,
        LowRank,
        Model,
        Result,
        Row,
        from_matrices,
        load,
        open_run,
    )

__version__ = "0.2.0"
__all__ = [
    "AnswerExpansion",
    "Expansion",
    "LowRank",
    "Model",
    "PathsumError",
    "Result",
    "Row",
    "from_matrices",
    "load",
    "open_run",
]


def __getattr__(name: str) -> object:
    # torch takes seconds to import, so it waits until something needs it.
    if name in __all__:
        return getattr(import_module("pathsum.api"), name)
    raise AttributeError(f"module 'pathsum' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
