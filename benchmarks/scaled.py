"""the memory that an 8B Llama would need on a GPU of 80 GB, from a narrower one on a shorter prompt"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import torch
from allocations import Allocations
from gpu import CONFIG
from transformers import AutoModelForCausalLM, LlamaConfig

import pathsum
from pathsum.circuits.experiment import experiment_bytes
from pathsum.model.memory import run_bytes
from pathsum.paths.bounds import Probes

from harness import report

WEIGHTS, FREE = 16.06e9, 63e9
ASKING = ("budget", "edits.edges", "many.batches", "model.memory")
# Constants that count rows, as they are on a GPU.
ROWS = {
    "model.positions._TILE_ON_CPU": 256,
    "model.positions._ONE_TILE": 128,
    "model.maps._ROWS_AT_ONCE": 256,
    "circuits.scores.ROWS_AT_ONCE": 256,
}


def narrower(times: int) -> pathsum.Model:
    sizes = ("hidden_size", "intermediate_size", "head_dim", "vocab_size")
    scaled = {size: getattr(CONFIG, size) // times for size in sizes}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG.to_dict() | scaled)).save_pretrained(
            folder
        )
        return pathsum.load(folder, device="cpu")


def measure(job: str, length: int, narrow: int, short: int) -> None:
    """A run holds in proportion to its width and its tokens, so its peak is scaled up by both."""
    model, scale = narrower(narrow), narrow * short
    ids = torch.randint(1000, (length // short,), generator=torch.manual_seed(0)).tolist()
    asked = {"target": 1, "versus": 2, "contrast": [*ids[:2], ids[2] + 1, *ids[3:]]}
    jobs: dict[str, Callable[[], object]] = {
        "a contrast split by token": lambda: model.expand(ids, **asked).split("token"),
        "a contrast's top 20": lambda: (paths := model.expand(ids, **asked)).top(20) and paths,
        "circuit of 100 edges": lambda: model.circuit(ids, **asked, edges=100),
    }
    with ExitStack() as stack, Allocations() as made:

        def free(device: torch.device) -> int:
            return int(FREE / scale) - made.held

        for module in ASKING:
            stack.enter_context(mock.patch(f"pathsum.{module}.free_memory", free))
        for name, rows in ROWS.items():
            stack.enter_context(mock.patch(f"pathsum.{name}", rows // short))
        stack.enter_context(mock.patch("pathsum.circuits.experiment._MOST_SCORES", 0))
        estimate = run_bytes(model._loaded.weights, len(ids), 2)
        if "circuit" in job:
            estimate = experiment_bytes(model._loaded, len(ids), edges=True)
        paths = jobs[job]()
        if isinstance(paths, pathsum.Expansion):
            estimate += Probes.cost(paths._run, paths._paths.automaton).memory
    report(
        f"{length:,} tokens: {job}",
        f"{made.peak * scale / 1e9:4.1f} GB beyond the weights",
        f"{(made.peak * scale + WEIGHTS) / 1e9:4.1f} GB with them",
        f"(the estimate is {estimate / made.peak:.2f} of that peak)",
    )


def main() -> None:
    measure("a contrast split by token", 8000, 8, 16)
    measure("a contrast's top 20", 8000, 8, 16)
    measure("circuit of 100 edges", 128, 4, 1)
    measure("circuit of 100 edges", 2000, 4, 8)
