"""The formats of quantised weights that are read: MXFP4, FP8, and bitsandbytes' 4 and 8 bits."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.config import Config
from pathsum.model.packed import Codes, Packed, Room

_METHODS = {"mxfp4": "MXFP4", "fp8": "FP8", "bitsandbytes": "bitsandbytes"}
_FOUR_BIT_FLOATS = [sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_MX_BLOCK, _EXPONENT_BIAS = 32, 127
_FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_STATE = ".quant_state.bitsandbytes__"


@dataclass(frozen=True, eq=False)
class Mxfp4(Codes):
    """Two four-bit floats in a byte, the low half first. Each 32 share a power of two."""

    blocks: Tensor
    exponents: Tensor

    def rows(self, first: int, stop: int, room: Room) -> Float[Tensor, "row width"]:
        values = torch.tensor(_FOUR_BIT_FLOATS, dtype=torch.float32, device=self.blocks.device)
        x = _looked_up(values, self.blocks[first:stop], room, low_first=True)
        scales = _powers(self.exponents[first:stop])
        return x.view(*scales.shape, _MX_BLOCK).mul_(scales[..., None]).flatten(1)


@dataclass(frozen=True, eq=False)
class Scaled(Codes):
    """Numbers of eight bits, with a scale for each block. Each matrix of a stack has `height` rows."""

    values: Tensor  # as bytes, since torch cannot pickle a float of eight bits
    kind: torch.dtype
    scales: Tensor
    block: tuple[int, int]
    height: int

    def rows(self, first: int, stop: int, room: Room) -> Float[Tensor, "row width"]:
        (tall, wide), rows = self.block, torch.arange(first, stop, device=self.values.device)
        own = rows // self.height * math.ceil(self.height / tall) + rows % self.height // tall
        values, scales = self.values[first:stop].view(self.kind), self.scales[own]
        x = room(values.numel(), torch.float32).view(values.shape).copy_(values)
        whole = self.width // wide  # The last block may be narrower.
        x[:, : whole * wide].unflatten(1, (whole, wide)).mul_(scales[:, :whole, None])
        x[:, whole * wide :].mul_(scales[:, -1:])
        return x


@dataclass(frozen=True, eq=False)
class FourBit(Codes):
    """Two places in a table in each byte, the high half first. Blocks run on from row to row.

    Their scales may be `nested`: places in another table, which have blocks and an offset of their own.
    """

    places: Tensor
    table: Tensor
    scales: Tensor
    block: int
    rounded_to: torch.dtype
    nested_table: Tensor | None = None
    nested_scales: Tensor | None = None
    nested_block: int = 1
    offset: float = 0.0

    def rows(self, first: int, stop: int, room: Room) -> Float[Tensor, "row width"]:
        start, end = first * self.width, stop * self.width
        blocks = torch.arange(start // self.block, -(-end // self.block), device=self.places.device)
        scales = self.scales[blocks]
        if self.nested_table is not None and self.nested_scales is not None:
            outer = self.nested_scales[blocks // self.nested_block]
            scales = self.nested_table[scales.long()] * outer + self.offset
        skipped, size = start % self.block, len(blocks) * self.block // 2
        places = self.places.flatten()[(start - skipped) // 2 :][:size]
        if len(places) < size:
            places = torch.nn.functional.pad(places, (0, size - len(places)))
        x = _looked_up(self.table, places, room, low_first=False).view(-1, self.block)
        x = x.mul_(scales[:, None]).flatten()[skipped:][: end - start]
        if self.rounded_to != torch.float32:
            x.copy_(room(len(x), self.rounded_to).copy_(x))
        return x.view(stop - first, self.width)


def _looked_up(
    table: Tensor, packed: Tensor, room: Room, *, low_first: bool
) -> Float[Tensor, "twice"]:
    every = torch.arange(256, device=table.device)
    halves = [every & 15, every >> 4]
    pairs = table.float()[torch.stack(halves if low_first else halves[::-1], 1)]
    places = room(packed.numel(), torch.int32).copy_(packed.flatten())
    found = room(2 * len(places), torch.float32).view(len(places), 2)
    return torch.index_select(pairs, 0, places, out=found).flatten()


def _powers(exponents: Tensor) -> Tensor:
    return (exponents.float() - _EXPONENT_BIAS).exp2()


def method_of(config: Config) -> str | None:
    """In words. One that is not read is refused."""
    if not config.get("quantization_config"):
        return None
    settings = config.section("quantization_config")
    in_bits = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    given = settings.get("quant_method") or ("bitsandbytes" if in_bits else "an unnamed method")
    method = str(getattr(given, "value", given)).lower()
    if method not in _METHODS:
        raise PathsumError(
            f"This checkpoint is quantised (quantization_config: {method[:40]}), and pathsum reads "
            f"only {', '.join(_METHODS.values())}. Use the model's original checkpoint, which "
            "bitsandbytes can pack if it is too large."
        )
    return _METHODS[method]


def unpacked(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], *, stored_in_out: bool
) -> dict[str, Tensor]:
    """Each quantised matrix as one tensor, under the name that it would have if it were plain."""
    left = {
        name: x
        for name, x in tensors.items()
        if not name.endswith(("input_scale", "activation_scale"))
    }
    for name in list(left):
        read: Callable[[], tuple[str, Packed]] | None = None
        if name.endswith("_blocks"):
            read = partial(_mxfp4, left, name.removesuffix("_blocks"))
        elif name.endswith("_scale_inv"):
            read = partial(
                _fp8, left, name.removesuffix("_scale_inv"), settings.get("weight_block_size")
            )
        elif name.endswith(".SCB"):
            read = partial(_int8, left, name.removesuffix("SCB") + "weight")
        elif _STATE in name:
            read = partial(_four_bit, left, name)
        try:
            if read:
                plain, matrix = read()
                left[plain] = matrix.T if stored_in_out and not matrix.stack else matrix
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise PathsumError(
                f"The quantised weights around {name[:200]} are incomplete or do not fit together "
                f"({str(error)[:120]}). Download or save the model again."
            ) from None
    return left


def _whole(codes: Codes, rows: int, *, turned: bool = False, stack: int = 0) -> Packed:
    return Packed(codes, range(rows), range(codes.width), turned, stack)


def _check(fits: bool) -> None:
    if not fits:
        raise ValueError("a shape or a type is wrong")


def _mxfp4(left: dict[str, Tensor], name: str) -> tuple[str, Packed]:
    blocks, exponents = left.pop(f"{name}_blocks"), left.pop(f"{name}_scales")
    experts, rows, count = exponents.shape
    _check(blocks.shape == (*exponents.shape, _MX_BLOCK // 2))
    _check(blocks.dtype == exponents.dtype == torch.uint8)
    codes = Mxfp4(count * _MX_BLOCK, blocks.flatten(0, 1), exponents.flatten(0, 1))
    return name, _whole(codes, experts * rows, turned=True, stack=experts)


def _fp8(left: dict[str, Tensor], name: str, block: Any) -> tuple[str, Packed]:
    values, scales = left[name], left.pop(f"{name}_scale_inv")
    *stack, height, width = values.shape
    count = math.prod(stack)
    tall, wide = (height, width) if scales.numel() == count else block or (128, 128)
    grid = count * math.ceil(height / tall), math.ceil(width / wide)
    _check(values.dtype in (torch.float8_e4m3fn, torch.float8_e5m2))
    _check(
        scales.numel() == count or (scales.numel(), scales.shape[-1]) == (math.prod(grid), grid[1])
    )
    scales = _powers(scales) if scales.dtype == torch.uint8 else scales.float()
    codes = Scaled(
        width,
        values.flatten(0, -2).view(torch.uint8),
        values.dtype,
        scales.reshape(grid),
        (tall, wide),
        height,
    )
    return name, _whole(codes, count * height, stack=count if stack else 0)


def _int8(left: dict[str, Tensor], name: str) -> tuple[str, Packed]:
    module = name.removesuffix("weight")
    values, largest = left[name], left.pop(f"{module}SCB")
    layout, (height, width) = left.pop(f"{module}weight_format", None), values.shape
    _check(values.dtype == torch.int8 and largest.shape == (height,))
    if layout is not None and int(layout):
        raise ValueError("its rows were reordered for one kind of GPU")
    codes = Scaled(width, values, values.dtype, largest.float()[:, None] / 127, (1, width), height)
    return name, _whole(codes, height)


def _four_bit(left: dict[str, Tensor], state_name: str) -> tuple[str, Packed]:
    name, state = state_name.partition(_STATE)[0], json.loads(bytes(left.pop(state_name).tolist()))
    (height, width), block = state["shape"], state["blocksize"]
    places = left[name].flatten().view(torch.uint8)
    table, scales = (left.pop(f"{name}.{part}") for part in ("quant_map", "absmax"))
    _check(len(places) == (height * width + 1) // 2 and table.shape == (16,) and block > 0)
    if left[name].shape == (height, width // 2) and scales.shape == (width // block, height):
        places, scales = _in_plain_order(places, width), scales.T.flatten().float()
    _check(scales.shape == (math.ceil(height * width / block),))
    nested: tuple[Any, ...] = ()
    if "nested_blocksize" in state:
        outer_table, outer = (left.pop(f"{name}.nested_{part}") for part in ("quant_map", "absmax"))
        nested = outer_table, outer, state["nested_blocksize"], float(state["nested_offset"])
        _check(outer_table.shape == (256,) and len(outer) * nested[2] >= len(scales) > 0)
    _check(bool(nested) == (scales.dtype == torch.uint8))
    codes = FourBit(width, places, table, scales, block, _FLOATS[state["dtype"]], *nested)
    return name, _whole(codes, height)


def _in_plain_order(places: Tensor, width: int) -> Tensor:
    """From the order for CPUs with AVX-512: 32 rows of two columns lie together, in 32 bytes.

    The low halves of those bytes have the first 16 rows.
    """
    tiles = places.view(-1, width // 2, 16, 2)
    first, second = torch.cat([tiles & 15, tiles >> 4], 2).unbind(-1)
    return (first << 4 | second).mT.flatten()
