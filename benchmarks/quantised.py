"""SmolLM2-360M packed by bitsandbytes: peak memory beside its file's size, and time beside plain"""

import statistics
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from harness import MARY, pathsum_process, process, report

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"load_in_8bit": True},
}


def main() -> None:
    _, imports, _ = process(sys.executable, "-c", "import pathsum.api, pathsum.cli")
    plain = statistics.median(pathsum_process("split", NAME, MARY)[0] for _ in range(3))
    for name, settings in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            packing = BitsAndBytesConfig(**settings)
            AutoModelForCausalLM.from_pretrained(NAME, quantization_config=packing).save_pretrained(
                folder
            )
            AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
            size = (Path(folder) / "model.safetensors").stat().st_size / 1e9
            # How much freed memory malloc uses again differs from run to run.
            runs = [pathsum_process("split", folder, MARY) for _ in range(9)]
        elapsed = statistics.median(run[0] for run in runs)
        peaks = [run[1] - imports for run in runs]
        peak = statistics.median(peaks)
        report(
            f"split, {name}",
            f"{peak:.2f} GB beyond imports, {peak / size:.2f} of its file",
            f"(at most {max(peaks) / size:.2f})",
            f"{elapsed / plain:.1f} of the plain model's {plain:.1f} s",
        )
