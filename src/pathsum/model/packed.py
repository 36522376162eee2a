"""A quantised matrix that stays packed, and is decoded a piece at a time.

It is a tensor, so that a `Linear` holds it like any other. A transpose or a slice only moves a window
on the codes. Any other operation decodes that window first.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

# Gives uninitialised memory for so many numbers. One decoding asks once at most for each type.
Room = Callable[[int, torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class Codes:
    """A matrix as one format stores it, with a row for each output. A stack's rows lie end to end."""

    width: int

    def rows(self, first: int, stop: int, room: Room) -> Float[Tensor, "row width"]:
        """In float32."""
        raise NotImplementedError

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: x.to(device) for name, x in self.tensors.items()}
        return replace(self, **moved)


class Packed(Tensor):
    """Some `rows` and `columns` of the codes, perhaps `turned`. A `stack` has so many matrices."""

    codes: Codes
    rows: range
    columns: range
    turned: bool
    stack: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["Packed"],
        codes: Codes,
        rows: range,
        columns: range,
        turned: bool = False,
        stack: int = 0,
    ) -> "Packed":
        shape, strides = [len(rows) // max(stack, 1), len(columns)], [len(columns), 1]
        order, size = slice(None, None, -1 if turned else 1), shape[0] * shape[1]
        shape, strides = [stack] * bool(stack) + shape[order], [size] * bool(stack) + strides[order]
        device = next(iter(codes.tensors.values())).device
        made: Packed = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=torch.float32, device=device
        )
        vars(made).update(codes=codes, rows=rows, columns=columns, turned=turned, stack=stack)
        return made

    def decoded(self, room: Room | None = None) -> Tensor:
        def fresh(count: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(count, dtype=dtype, device=self.device)

        rows, columns = self.rows, self.columns
        x = self.codes.rows(rows.start, rows[-1] + 1 if rows else rows.start, room or fresh)
        x = x[:: rows.step, columns.start : columns.stop : columns.step]
        x = x.unflatten(0, (self.stack, -1)) if self.stack else x
        return x.mT if self.turned else x

    def on(self, device: torch.device) -> "Packed":
        return self._with(codes=self.codes.to(device))

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self._with(turned=not self.turned)

    def __getitem__(self, key: Any) -> Tensor:
        if self.stack and isinstance(key, int):
            size, number = len(self.rows) // self.stack, range(self.stack)[key]
            return self._with(rows=self.rows[number * size : (number + 1) * size], stack=0)
        if not self.stack and isinstance(key, int):
            return self[key : key + 1 or None].to(torch.float32)[0]
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if self.stack or len(keys) != 2 or not all(isinstance(each, slice) for each in keys):
            return self.decoded()[key]
        rows, columns = reversed(keys) if self.turned else keys
        return self._with(rows=self.rows[rows], columns=self.columns[columns])

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def split(self, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
        pieces = (slice(n, n + split_size) for n in range(0, self.shape[dim], split_size))
        return tuple(self[piece] if dim == 0 else self[:, piece] for piece in pieces)

    def to(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self.decoded().to(*arguments, **keywords)

    def float(self, **_: Any) -> Tensor:
        return self.decoded()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operation: Callable[..., Any],
        _: Any,
        arguments: Sequence[Any] = (),
        keywords: Any = None,
    ) -> Any:
        def plain(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(map(plain, x))
            return x.decoded() if isinstance(x, Packed) else x

        return operation(*plain(arguments), **(keywords or {}))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Packed, (self.codes, self.rows, self.columns, self.turned, self.stack)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._with(codes=copy.deepcopy(self.codes, memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{type(self.codes).__name__} of shape {list(self.shape)}>"

    def _with(self, **changes: Any) -> "Packed":
        return Packed(**vars(self) | changes)


def stored(tensor: Tensor) -> list[Tensor]:
    """What takes up its memory."""
    return list(tensor.codes.tensors.values()) if isinstance(tensor, Packed) else [tensor]
