"""SmolLM2-360M packed by bitsandbytes: peak memory beside its file's size, and time beside plain"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from harness import MARY, pathsum_process, process, report

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"load_in_8bit": True},
}


def measured(**loading: Any) -> tuple[float, float, list[float]]:
    """The file's gigabytes, the median time and each peak."""
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_pretrained(NAME, **loading).save_pretrained(folder)
        AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
        size = (Path(folder) / "model.safetensors").stat().st_size / 1e9
        runs = [pathsum_process("split", folder, MARY) for _ in range(9)]
    return size, statistics.median(run[0] for run in runs), [run[1] for run in runs]


def main() -> None:
    _, imports, _ = process(sys.executable, "-c", "import pathsum.api, pathsum.cli")
    # In float32 nothing is converted, so all beyond the file is torch, the tokenizer and the run.
    size, plain, peaks = measured(dtype=torch.float32)
    besides = min(peaks) - size
    report(
        "split, float32", f"{besides:.2f} GB beyond its file, of which imports are {imports:.2f}"
    )
    for name, settings in FORMATS.items():
        size, elapsed, peaks = measured(quantization_config=BitsAndBytesConfig(**settings))
        report(
            f"split, {name}, at worst",
            f"{(max(peaks) - besides) / size:.2f} of its {size:.2f} GB beyond that",
            f"{(max(peaks) - imports) / size:.2f} beyond imports alone",
            f"{elapsed / plain:.1f} of float32's {plain:.1f} s",
        )
