"""An adapter as peft saves it: adapter_config.json, and tensors named for the modules they change."""

import math
import re
from collections import defaultdict
from typing import Any

from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.checkpoint import read_tensors
from pathsum.model.config import Config, read_json
from pathsum.model.lora import (
    MERGE_FIRST,
    PREFIX,
    STACKED,
    Adapter,
    Update,
    check_settings,
    is_stacked,
)
from pathsum.model.repository import Repository
from pathsum.model.watching import FileWatch

SETTINGS = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The other ways to start an adapter, such as PiSSA's, take its first value off the base's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PARTS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_SAVE_AGAIN = "Check that the two files belong together, or save the adapter again with peft."


class SavedAdapter:
    """Its settings are checked at once. Its tensors are fetched only by `read`."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        values = read_json(repository.file(SETTINGS), "Save the adapter again with peft.")
        self._where = f"The adapter in {repository}"
        check_settings(values, self._where)
        start = values.get("init_lora_weights")
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            raise PathsumError(
                f"{self._where} sets init_lora_weights to {str(start)[:40]}, so it was trained on "
                f"weights that are not its base's. {MERGE_FIRST}"
            )
        self._settings = Config(values, f"{SETTINGS} in {repository}")

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and revision of the model that it was trained on."""
        name = self._settings.text("base_model_name_or_path", default="")
        return name, self._settings.text("revision", default="") or None

    @property
    def is_at_hand(self) -> bool:
        return any(name in self.repository.at_hand for name in _WEIGHTS)

    def read(self) -> Adapter:
        adapter = Adapter()
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        embeddings = set()
        for key, tensor in self._tensors().items():
            name = key.removeprefix(PREFIX)
            if found := re.fullmatch(r"(.*?)\.(lora_.*)", name):
                module, part = found.groups()
                if part not in _PARTS:
                    raise self._misfit(f"holds {name[:200]}, which is no part of LoRA or DoRA")
                parts[module][_PARTS[part]] = tensor
                if part.startswith("lora_embedding"):
                    embeddings.add(module)
            elif found := re.fullmatch(r"(.*)\.(?:base_layer|original_module)(\.\w+)", name):
                adapter.base[found[1] + found[2]] = tensor
            elif ".modules_to_save." not in name:  # Each of those is also under its plain name.
                adapter.copies[name] = tensor
        if not parts:
            raise self._misfit("holds no LoRA matrices")
        for module, tensors in parts.items():
            if parameter := self._parameter(module):
                adapter.updates[parameter.removesuffix(".weight")] = [
                    self._update(parameter, tensors)
                ]
            else:
                self._check_targeted(module)
                adapter.updates[module] = [self._update(module, tensors, module in embeddings)]
        return adapter

    def _parameter(self, wrapper: str) -> str | None:
        """What a wrapper of target_parameters changes. The first to be wrapped lies deepest."""
        module, depth = wrapper.replace(".base_layer", ""), wrapper.count(".base_layer")
        targets = self._settings.get("target_parameters") or []
        names = [f"{module}.weight", *filter(is_stacked, (f"{module}.{name}" for name in STACKED))]
        wrapped = [name for name in names if self._names(targets, name, "target_parameters")]
        if depth >= len(wrapped):
            return None
        version = re.findall("[0-9]+", self._settings.text("peft_version", default="0"))
        is_old = list(map(int, version[:2])) < [0, 19]
        if is_old and is_stacked(wrapped[-1]) and "gpt-oss" not in self.base[0].lower():
            raise PathsumError(
                f"{self._where} changes stacked experts, and was saved before peft 0.19, which turned "
                f"their matrices round. Load it with the peft that saved it. {MERGE_FIRST}"
            )
        return wrapped[-1 - depth]

    def _tensors(self) -> dict[str, Tensor]:
        names = [name for name in _WEIGHTS if name in self.repository.at_hand]
        name = next(iter(names), None) or next(filter(self.repository.has, _WEIGHTS), None)
        if name is None:
            raise PathsumError(
                f"{self.repository} has an {SETTINGS}, but no {' or '.join(_WEIGHTS)}. Restore "
                f"that, or remove {SETTINGS} to load a model without its adapter."
            )
        files = [self.repository.file(name)]
        watch, tensors = FileWatch(files), read_tensors(files, mapped=False)
        watch.check_reading()
        return tensors

    def _update(
        self, module: str, tensors: dict[str, Tensor], of_embedding: bool = False
    ) -> Update:
        settings = self._settings
        expected = {"down", "up"}
        if settings.flag("use_dora", default=False):
            expected.add("magnitude")
        if settings.flag("lora_bias", default=False):
            expected.add("bias")
        if set(tensors) != expected:
            raise self._misfit(
                f"has the parts {', '.join(sorted(tensors))} for {module}, where its settings "
                f"imply {', '.join(sorted(expected))}"
            )
        rank = self._setting(module, "rank_pattern", "r")
        shapes = [list(tensors[part].shape) for part in ("down", "up")]
        ranks = (
            shapes[0][0] if list(map(len, shapes)) == [2, 2] and shapes[0][0] == shapes[1][1] else 0
        )
        fits = ranks % rank == 0 if is_stacked(module) and rank > 0 else ranks == rank
        if not (ranks and fits):
            raise self._misfit(
                f"has matrices of shapes {shapes} for {module}, where its settings give rank {rank}"
            )
        divisor = math.sqrt(rank) if settings.flag("use_rslora", default=False) else rank
        scale = self._setting(module, "alpha_pattern", "lora_alpha") / divisor
        return Update(scale=scale, of_embedding=of_embedding, **tensors)

    def _setting(self, module: str, patterns: str, key: str) -> float:
        """That of the first pattern to match the end of the module's name, or else the usual one."""
        settings = self._settings
        value: Any = settings.values.get(key, 8)
        for pattern, special in settings.section(patterns).values.items():
            if self._matches(rf"(.*\.)?({pattern})", module, patterns):
                key, value = patterns, special
                break
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise PathsumError(
                f"{settings.where} gives {str(value)[:40]!r} in {key}, but it must be a number."
            )
        return value

    def _check_targeted(self, module: str) -> None:
        """peft would pass over matrices that the settings do not ask for, and we would use them."""
        targets = self._settings.get("target_modules")
        excluded = self._settings.get("exclude_modules")
        layers = self._settings.get("layers_to_transform")
        layer = re.search(r"\.(\d+)\.", module)
        if layer is None:
            return  # An embedding or a head may be adapted only because its twin is.
        layers = [layers] if isinstance(layers, int) else layers
        by_layer = isinstance(layers, list) and isinstance(targets, list) and module not in targets
        if by_layer and layers and int(layer[1]) not in layers:
            raise self._misfit(f"changes {module}, which layers_to_transform leaves out")
        if excluded and self._names(excluded, module, "exclude_modules"):
            raise self._misfit(f"changes {module}, which exclude_modules leaves out")
        listed = targets not in (None, "all-linear")
        if listed and not self._names(targets, module, "target_modules"):
            raise self._misfit(f"changes {module}, which target_modules leaves out")

    def _names(self, modules: object, module: str, key: str) -> bool:
        """A list holds the ends of names, and a text is a pattern for whole ones."""
        if isinstance(modules, list):
            return any(f".{module}".endswith(f".{end}") for end in modules)
        return self._matches(str(modules), module, key)

    def _matches(self, pattern: str, module: str, key: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise PathsumError(
                f"{self._settings.where} has a pattern in {key} that is no regular expression "
                f"({error.msg}). Correct it."
            ) from None

    def _misfit(self, fault: str) -> PathsumError:
        return PathsumError(f"{self._where} {fault}. {_SAVE_AGAIN}")
