"""An adapter's changes, made to a family's tensors once any that are quantised can be decoded.

An adapter names modules as they are in memory, which a checkpoint may not. Nor does it reliably say
which way round a matrix is stored. The family's design knows both.
"""

from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor

from pathsum.budget import Cost
from pathsum.errors import PathsumError
from pathsum.model.config import Config
from pathsum.model.families import DESIGNS, family_of
from pathsum.model.families.design import Design, Mixture, Names
from pathsum.model.lora import MERGE_FIRST, STACKED, Adapter, Update, is_stacked, merged
from pathsum.model.quantised import method_of, unpacked
from pathsum.progress import track

Value = TypeVar("Value")

_HEAD = "lm_head"
_WRONG_BASE = "Check that the adapter was trained on this model."


def resized(values: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """The config for an adapter that was trained with added tokens, and so has its own embedding."""
    names = _design(values).names
    embed = _plainly(names, adapter.base | adapter.copies).get(f"{names.embed}.weight")
    if embed is None or embed.dim() != 2:
        return values
    if isinstance(values.get("text_config"), dict):
        return values | {"text_config": values["text_config"] | {"vocab_size": len(embed)}}
    return values | {"vocab_size": len(embed)}


def decodable(tensors: dict[str, Tensor], values: dict[str, Any]) -> dict[str, Tensor]:
    """A quantised model's tensors, with each matrix as its family stores a plain one."""
    if not method_of(config := Config(values)):
        return tensors
    settings = config.section("quantization_config").values
    return unpacked(tensors, settings, stored_in_out=_design(values).names.transposed)


def adapted(
    tensors: dict[str, Tensor], adapter: Adapter, values: dict[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The tensors that are given are not written to. Those that change are made anew, in `dtype`."""
    design = _design(values)
    names = design.names
    tensors, base = _plainly(names, tensors), _plainly(names, adapter.base)
    embed, head = f"{names.embed}.weight", f"{_HEAD}.weight"
    table = tensors.get(embed)
    if design.tied and table is not None and _same(tensors.get(head, table), table):
        # Under two names, either twin can be changed without the other.
        shared = base.get(embed, base.get(head, table))
        base |= {embed: shared, head: shared}
    tensors |= base | _plainly(names, adapter.copies)
    updates = _plainly(names, adapter.updates)
    if design.mixture:
        updates = _on_experts(tensors, updates, design.mixture, dtype)
    for module in updates:
        if f"{module}.weight" not in tensors:
            raise PathsumError(
                f"The adapter changes {module[:200]}, which this model does not have. {_WRONG_BASE}"
            )
    matrices = [tensors[f"{module}.weight"] for module in updates]
    if matrices:
        memory = sum(matrix.numel() for matrix in matrices) * dtype.itemsize
        Cost(0, memory, matrices[0].device).check("Merging the adapter", MERGE_FIRST)
    for module in track(updates, "Merging the adapter"):
        stored_in_out = names.transposed and module != _HEAD
        _change(tensors, module, updates[module], dtype, stored_in_out=stored_in_out)
    return tensors


def _on_experts(
    tensors: dict[str, Tensor],
    updates: dict[str, list[Update]],
    mixture: Mixture,
    dtype: torch.dtype,
) -> dict[str, list[Update]]:
    """Stacked experts are changed here. What is left is for plain matrices, by their names on disk."""
    plain: dict[str, list[Update]] = {}
    for name, own in updates.items():
        layer, _, within = name.partition(".mlp.")
        if not is_stacked(name):
            on_disk = f"{layer}.{mixture.name}.{within}"
            plain[on_disk if f"{on_disk}.weight" in tensors else name] = own
            continue
        if any(len(update.down) % mixture.count for update in own):
            raise PathsumError(
                f"The adapter's {name} is not for {mixture.count} experts. {_WRONG_BASE}"
            )
        each = [
            [update.of_expert(n, mixture.count) for update in own] for n in range(mixture.count)
        ]
        if name in tensors:
            tensors[name] = _restacked(
                name, tensors[name], each, dtype, stored_in_out=bool(mixture.limit)
            )
            continue
        *inputs, output = mixture.matrices
        matrices = [output] if name.endswith(STACKED[1]) else inputs
        for (number, some), (part, matrix) in product(enumerate(each), enumerate(matrices)):
            halves = [replace(one, up=one.up.chunk(len(matrices))[part]) for one in some]
            plain[f"{layer}.{mixture.name}.experts.{number}.{matrix}"] = halves
    return plain


def _restacked(
    name: str, stack: Tensor, each: list[list[Update]], dtype: torch.dtype, *, stored_in_out: bool
) -> Tensor:
    Cost(0, stack.numel() * dtype.itemsize, stack.device).check("Merging the adapter", MERGE_FIRST)
    changed = torch.empty_like(stack, dtype=dtype)
    for number, updates in enumerate(each):
        one = {f"{name}.weight": stack[number]}
        _change(one, name, updates, dtype, stored_in_out=stored_in_out)
        changed[number] = one[f"{name}.weight"]
    return changed


def _same(head: Tensor, table: Tensor) -> bool:
    return torch.equal(head.to(table.device), table)


def _change(
    tensors: dict[str, Tensor],
    module: str,
    updates: list[Update],
    dtype: torch.dtype,
    *,
    stored_in_out: bool,
) -> None:
    weight = tensors[f"{module}.weight"]
    if weight.dim() != 2 or not weight.is_floating_point() or weight.itemsize < 2:
        raise PathsumError(
            f"The adapter changes {module}, which is no matrix that pathsum can decode. {_WRONG_BASE}"
        )
    turned = stored_in_out or updates[0].of_embedding
    weight = weight.T if turned else weight
    for update in updates:
        shape = [len(update.up), update.down.shape[1]]
        vectors = [vector for vector in (update.magnitude, update.bias) if vector is not None]
        if shape != list(weight.shape) or any(v.shape != weight.shape[:1] for v in vectors):
            raise PathsumError(
                f"The adapter's tensors for {module} are for a matrix of shape {shape}, and do not "
                f"fit this model's {list(weight.shape)}. {_WRONG_BASE}"
            )
        if update.bias is not None:
            if (bias := tensors.get(f"{module}.bias")) is None:
                raise PathsumError(
                    f"The adapter sets lora_bias, but {module} has no bias to add that to. Use an "
                    "adapter without it."
                )
            added = update.scale * update.bias.to(bias.device, dtype)
            tensors[f"{module}.bias"] = bias.to(dtype) + added
    weight = merged(weight, updates, dtype)
    tensors[f"{module}.weight"] = weight.T if turned else weight


def _design(values: dict[str, Any]) -> Design:
    config = Config(values)
    family = family_of(config)
    if family not in DESIGNS:
        raise PathsumError(
            "An adapter needs a model from transformers as its base, and this one is from "
            "TransformerLens. Check the adapter's base_model_name_or_path."
        )
    return DESIGNS[family](config)


def _plainly(names: Names, by_name: dict[str, Value]) -> dict[str, Value]:
    """Under one spelling of each name, and without what text never passes through."""
    plain = {}
    for name, value in by_name.items():
        for prefix in names.prefixes:
            name = name.removeprefix(prefix)
        if f"{name}.".startswith(f"{names.head}."):
            name = _HEAD + name.removeprefix(names.head)
        if not name.startswith(names.unused):
            plain[name] = value
    return plain
