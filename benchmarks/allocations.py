"""The bytes of the tensors that some work makes. Unlike a process's memory, they never vary."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """`held` is what is alive now, `peak` the most that was, and `largest` the largest tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = self.largest = 0

    def __torch_dispatch__(self, work: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        made = work(*given, **(named or {}))
        if not any(each.alias_info for each in work._schema.returns):
            known = {id(storage) for storage in _storages((given, named))}
            for storage in _storages(made):
                if id(storage) not in known:
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return made

    def _add(self, size: int) -> None:
        self.held += size
        self.peak, self.largest = max(self.peak, self.held), max(self.largest, size)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
