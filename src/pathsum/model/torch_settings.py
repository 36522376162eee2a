"""The same numbers, whatever the caller has told torch.

Autocast and TF32 lower the precision of every product, a default dtype or device changes what new
tensors are, and inference mode forbids the gradients that circuits need. So every public call runs
with those set aside, and puts them back. Gradients stay off if the caller has them off: code that
needs them asks, with `recording_gradients`.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pathsum.errors import OUT_OF_MEMORY, PathsumError, is_out_of_memory

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
AnyClass = TypeVar("AnyClass", bound=type)

_DEVICES = ("cpu", "cuda", "mps")


def shielded(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """The function, run with torch's own defaults. Running out of memory is our own error."""
    if getattr(function, "_shielded", False):
        return function

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        if _thread.inside:
            return function(*arguments, **keywords)
        try:
            with _defaults():
                return function(*arguments, **keywords)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        # Out here no traceback holds the tensors, as a notebook's last error otherwise would.
        raise PathsumError(OUT_OF_MEMORY)

    @wraps(function)
    def generate(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        # Between two items, it is the caller's code that runs.
        items: Any = function(*arguments, **keywords)
        end, step = object(), shielded(lambda: next(items, end))
        while (item := step()) is not end:
            yield item

    wrapper: Any = generate if inspect.isgeneratorfunction(function) else call
    wrapper._shielded = True
    return wrapper


def shield(kind: AnyClass) -> AnyClass:
    """Shield every method and property of a class, with those that it inherits from ours."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pathsum.")]
    for owner in {kind, *ours}:
        for name, member in list(vars(owner).items()):
            if inspect.isfunction(member):
                setattr(owner, name, shielded(member))
            elif isinstance(member, staticmethod | classmethod):
                setattr(owner, name, type(member)(shielded(member.__func__)))
            elif isinstance(member, property) and member.fget:
                setattr(owner, name, member.getter(shielded(member.fget)))
            elif isinstance(member, cached_property):
                member.func = shielded(member.func)
    return kind


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Record gradients, even through tensors that were made in inference mode."""
    with torch.enable_grad(), _OrdinaryTensors():
        yield


class _OrdinaryTensors(TorchFunctionMode):
    """Autograd will not keep a tensor from inference mode, so it gets another on the same memory.

    That may be a weight of a live model, or anything that a metric function uses.
    """

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        named = {name: _ordinary(value) for name, value in (keywords or {}).items()}
        return function(*_ordinary(arguments), **named)


def _ordinary(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_ordinary, value))
    if not isinstance(value, Tensor) or not value.is_inference():
        return value
    empty = torch.empty(0, dtype=value.dtype, device=value.device)
    return empty.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


@contextmanager
def _defaults() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_process.defaults())
        for device in _DEVICES:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.is_inference_mode_enabled():
            recording = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(recording))
        # Naming a device slows every operation, so it is done only to overrule another.
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        stack.callback(setattr, _thread, "inside", False)
        _thread.inside = True
        yield


class _Thread(threading.local):
    inside = False


class _Process:
    """The settings that all threads share. The first call to start sets them aside, and the last
    to end puts them back."""

    def __init__(self) -> None:
        self._lock, self._calls, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def defaults(self) -> Iterator[None]:
        with self._lock:
            if not self._calls:
                _float32_by_default(self._undo)
                _full_products(self._undo)
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._undo.close()


def _float32_by_default(undo: ExitStack) -> None:
    if torch.get_default_dtype() != torch.float32:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)


def _full_products(undo: ExitStack) -> None:
    """torch has one switch for all backends and, from 2.9, also one for each."""
    switches: list[Any] = []
    if hasattr(torch.backends, "fp32_precision"):
        switches = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul")]  # noqa: B009
        if all(switch.fp32_precision in ("none", "ieee") for switch in switches):
            return
    # The old switch cannot be read while the new ones disagree with it, and setting it sets them.
    for switch in switches:
        # One that is "none" reads as the more general setting that it follows.
        before, switch.fp32_precision = switch.fp32_precision, "none"
        own = "none" if switch.fp32_precision == before else before
        undo.callback(setattr, switch, "fp32_precision", own)
        switch.fp32_precision = "ieee"
    if (precision := torch.get_float32_matmul_precision()) != "highest":
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")


_thread, _process = _Thread(), _Process()
