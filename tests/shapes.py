"""Enforces the shapes in signatures, in the modules that pyproject.toml names, at a small cost.

A check costs more than a tiny model's arithmetic. So each function is checked on its first few calls
in every test. A nested function is not checked: its checker would be compiled on each outer call.
"""

import functools
from collections import Counter
from dataclasses import is_dataclass

import jaxtyping

CHECKED_CALLS = 4

calls = Counter()
_jaxtyped = jaxtyping.jaxtyped


def install():
    """jaxtyping's import hook decorates every function and class with whatever has this name."""
    jaxtyping.jaxtyped = lambda *, typechecker: functools.partial(_decorated, typechecker)


def _decorated(typechecker, plain):
    if "<locals>" in plain.__qualname__:
        return plain
    if not isinstance(plain, type):
        return _checked_at_first(typechecker, plain)
    if is_dataclass(plain):
        plain.__init__ = _checked_at_first(typechecker, plain.__init__)
    return plain


def _checked_at_first(typechecker, plain):
    checked = functools.cache(lambda: _jaxtyped(plain, typechecker=typechecker))

    @functools.wraps(plain)
    def call(*arguments, **keywords):
        calls[plain] += 1
        function = checked() if calls[plain] <= CHECKED_CALLS else plain
        return function(*arguments, **keywords)

    return call
