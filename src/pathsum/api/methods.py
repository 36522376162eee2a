"""How a question becomes a public method, which is safe from weights that change.

A `Model` reads a model in memory again when it has changed. An `Expansion` cannot: it holds one
run's activations and shares the weights, so once those are overwritten, its numbers would be those
of no model. A result works out all its facts at once, and is then safe from any change. A mapped
file seldom changes, so there a result waits until a costly fact is read, and checks the file then.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from pathsum.errors import PathsumError
from pathsum.model.loading import Loaded
from pathsum.questions.result import Result

PublicClass = TypeVar("PublicClass", bound=type)

# What an expansion keeps from its forward pass, and so can always give.
_MEASURED = ("tokens", "contrast", "total", "ends", "constant", "answer")


def method_of(question: Callable[..., Any], subject: str) -> Callable[..., Any]:
    """Its first argument comes from the attribute `subject`, so its options are written only once."""

    @wraps(question)
    def method(self: object, /, *given: Any, **options: Any) -> Any:
        return question(getattr(self, subject), *given, **options)

    signature = inspect.signature(question)
    first, *others = signature.parameters.values()
    first = first.replace(name="self", annotation=first.empty)
    vars(method)["__signature__"] = signature.replace(parameters=[first, *others])
    method.__name__ = question.__name__.rstrip("_")
    return method


def follow_changes(model: PublicClass) -> PublicClass:
    """Make each public method of a `Model` start from the live model as it is now."""
    for name, method in inspect.getmembers(model, inspect.isfunction):
        if not name.startswith("_"):
            setattr(model, name, _checking(method, lambda self: self._refresh()))
    _check_copies(model, lambda self: self._refresh())
    return model


def refuse_changes(expansion: PublicClass) -> PublicClass:
    """Make an `Expansion` refuse to work with weights that were overwritten after it was made."""
    for name, member in list(vars(expansion).items()):
        if name.startswith("_") or name in _MEASURED:
            continue
        if isinstance(member, property) and member.fget:
            setattr(expansion, name, member.getter(_checking(member.fget, _intact)))
        elif inspect.isfunction(member):
            setattr(expansion, name, _checking(member, _intact))
    _check_copies(expansion, _intact)
    return expansion


def _check_copies(kind: Any, check: Callable[[Any], Loaded]) -> None:
    """A copy or a pickle is no longer watched, so it must not start out as a mixture."""
    kind.__getstate__ = _checking(lambda self: vars(self), check)


def _checking(method: Callable[..., Any], check: Callable[[Any], Loaded]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        model = check(self)
        answer = method(self, *arguments, **keywords)
        watches = [each.watch for each in model.both if each.watch]
        if watches and isinstance(answer, Result):
            for fact in answer._keys():  # The costly ones are otherwise worked out when read.
                getattr(answer, fact)
        # Another thread or process may have written meanwhile, or a metric function.
        model.check_files()
        if any(watch.counted_a_write() for watch in watches):
            raise PathsumError(
                f"The weights of {model.name} changed while this question was being answered. Ask "
                "it again, and leave them as they are until it returns."
            )
        return answer

    return call


def _intact(expansion: Any) -> Loaded:
    model: Loaded = expansion._run.model
    model.check_unchanged("this expansion")
    return model
