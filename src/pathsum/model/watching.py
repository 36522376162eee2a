"""Noticing, at each use, that a model in memory has changed since it was read.

torch counts the writes to a tensor, but not those made through `.data` or by a fused optimiser. So
some values are compared too: all of a small tensor, and one from every row and every column of a
large one. Reading them all would cost as much as a forward pass.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Int, UInt8
from torch import Tensor

from pathsum.model.adapters.modules import switches
from pathsum.model.transformer import Transformer

_READ_WHOLE = 1 << 16
# Where the hooks are defined that these libraries add for their own bookkeeping.
_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.")


class Watch:
    """A model as it was at one time, and the weights that were read from it then."""

    def __init__(self, model: torch.nn.Module, weights: Transformer) -> None:
        self.model = model
        self._state = _state(model)
        theirs = {_memory(parameter) for parameter in _parameters(model)}
        self._shared = [tensor for tensor in _tensors(weights) if _memory(tensor) in theirs]
        self._marks = _marks(self._shared)

    def changed(self) -> bool:
        """Whether the model might now compute something else."""
        return _state(self.model) != self._state

    def overwritten(self) -> bool:
        """Whether our own weights have changed, through the memory that they share with it."""
        return _marks(self._shared) != self._marks

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle has weights of its own, so in it this is None.
        return type(None), ()


def hooked_modules(model: torch.nn.Module) -> list[str]:
    """The modules with hooks on their forward pass, other than their library's own."""
    return [
        name or "the model itself"
        for name, module in model.named_modules()
        if any(
            not str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS)
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        )
    ]


def _state(model: torch.nn.Module) -> list[object]:
    everywhere = torch.nn.modules.module
    state: list[object] = [*everywhere._global_forward_pre_hooks, *everywhere._global_forward_hooks]
    for module in _modules(model):
        code = type(module).forward, vars(module).get("forward")
        hooks = [*module._forward_pre_hooks, *module._forward_hooks]
        constants = [value for value in vars(module).values() if type(value) is float]
        state.append((module, code, hooks, constants, switches(module)))
    return [*state, *_marks(_parameters(model))]


def _modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A TransformerBridge does not count the model that it wraps among its modules."""
    inner = getattr(model, "original_model", model)
    return list(dict.fromkeys([*model.modules(), *(inner.modules() if inner is not model else ())]))


def _parameters(model: torch.nn.Module) -> list[Tensor]:
    each = (parameter for module in _modules(model) for parameter in module._parameters.values())
    return list(dict.fromkeys(parameter for parameter in each if parameter is not None))


def _marks(tensors: Iterable[Tensor]) -> list[object]:
    """Each tensor's place and count of writes, and for each device a checksum of their samples."""
    marks: list[object] = []
    samples = defaultdict(list)
    for tensor in tensors:
        if not tensor.is_meta:
            writes = 0 if tensor.is_inference() else tensor._version
            marks.append((tensor.data_ptr(), tensor.shape, writes))
            samples[tensor.device].append(_sample(tensor.detach()))
    # Joined first, as each transfer waits for its device.
    return [*marks, *(zlib.crc32(torch.cat(own).cpu().numpy().data) for own in samples.values())]


def _sample(values: Tensor) -> UInt8[Tensor, "byte"]:
    if values.numel() > _READ_WHOLE:
        columns = values.shape[-1]
        values = values.take(_diagonal(values.numel() // columns, columns, values.device))
    return values.reshape(-1).contiguous().view(torch.uint8)


@lru_cache(maxsize=64)
def _diagonal(rows: int, columns: int, device: torch.device) -> Int[Tensor, "place"]:
    """Places in a flattened matrix, along a diagonal that wraps round until it has met every line."""
    steps = torch.arange(max(rows, columns), device=device)
    return steps % rows * columns + steps % columns


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _tensors(item)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
