"""SmolLM2-360M packed by bitsandbytes: peak memory beside its file's size, and time beside plain"""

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
    plain, _, _ = pathsum_process("split", NAME, MARY)
    for name, settings in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            packing = BitsAndBytesConfig(**settings)
            AutoModelForCausalLM.from_pretrained(NAME, quantization_config=packing).save_pretrained(
                folder
            )
            AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
            size = (Path(folder) / "model.safetensors").stat().st_size / 1e9
            elapsed, peak, _ = pathsum_process("split", folder, MARY)
        memory = (
            f"{peak - imports:.2f} GB beyond imports, {(peak - imports) / size:.2f} of its file"
        )
        report(
            f"split, {name}", memory, f"{elapsed / plain:.1f} of the plain model's {plain:.0f} s"
        )
