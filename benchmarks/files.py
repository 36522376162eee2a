"""run: time on GPT-2 against transformers' batched forward pass, and memory as the file grows"""

import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

import pathsum

import indirect_object
from harness import pathsum_process, reference, report, seconds

NAME = "openai-community/gpt2"


def main() -> None:
    rows, model, peer = indirect_object.prompts(10_000), pathsum.load(NAME), reference(NAME)
    tokenizer, by_length = AutoTokenizer.from_pretrained(NAME), defaultdict(list)
    for ids in tokenizer([tokenizer.bos_token + row["prompt"] for row in rows[:1000]]).input_ids:
        by_length[len(ids)].append(ids)

    def forward() -> None:
        for alike in by_length.values():
            for batch in torch.tensor(alike).split(64):
                peer(batch, logits_to_keep=1, use_cache=False)

    model.run(rows[:8])
    theirs = seconds(forward)
    for job, options in (
        ("prompts split by head", {}),
        ("pairs split by through,port", {"pairs": True, "by": "through,port"}),
    ):
        ours = seconds(partial(model.run, rows[:1000], **options))
        report(f"1,000 {job}", f"{ours / theirs:.2f} of the peer's time", f"({ours:.1f} s)")
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 10_000):
            file = Path(folder) / f"{count}.json"
            file.write_text(json.dumps(rows[:count]))
            options = "--by", "through,port", "-o", file.with_suffix(".parquet")
            elapsed, peak, _ = pathsum_process("run", "pythia-70m", file, *options)
            job = f"pythia-70m, the whole process, {count:,} pairs to Parquet"
            report(job, f"{elapsed:.0f} s", f"{peak:.2f} GB")
