"""run: time on GPT-2 against transformers' batched forward pass, and memory as the file grows"""

import json
import random
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import pathsum

import indirect_object
from harness import pathsum_process, prompt_ids, reference, report, seconds

NAME = "openai-community/gpt2"


def unequal_pairs(count: int) -> list[dict[str, list[int]]]:
    """Stretches of prose of 8 to 40 tokens. One token is changed, in half of them for two."""
    prose, choose, rows = prompt_ids(NAME, 1000)[1:], random.Random(0), []
    for number in range(count):
        length, start = choose.randint(8, 40 - number % 2), choose.randrange(900)
        ids, at = prose[start : start + length], choose.randrange(1, length - 1)
        other = [*ids[:at], *choose.sample(range(1000, 9000), 1 + number % 2), *ids[at + 1 :]]
        rows.append({"prompt": ids, "contrast": other})
    return rows


def of_any_length(model: pathsum.Model, peer: torch.nn.Module) -> None:
    rows = unequal_pairs(1000)
    prompts = [torch.tensor(row["prompt"]) for row in rows]

    def forward(prompts: list[torch.Tensor]) -> None:
        for start in range(0, len(prompts), 64):
            batch = pad_sequence(prompts[start : start + 64], True, -1, "left")
            peer(batch.clamp(min=0), attention_mask=batch >= 0, logits_to_keep=1, use_cache=False)

    padded, in_order = (
        seconds(partial(forward, each)) for each in (prompts, sorted(prompts, key=len))
    )
    ours = seconds(partial(model.run, rows, by="through,port", bos=False))
    shares = f"{ours / padded:.2f} of padded batches", f"{ours / in_order:.2f} of sorted ones"
    report("1,000 pairs of 8 to 40 tokens, by through,port", *shares, f"({ours:.1f} s)")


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
        ("prompts split by head", {"pairs": False}),
        ("pairs split by through,port", {"pairs": True, "by": "through,port"}),
    ):
        ours = seconds(partial(model.run, rows[:1000], **options))
        report(f"1,000 {job}", f"{ours / theirs:.2f} of the peer's time", f"({ours:.1f} s)")
    of_any_length(model, peer)
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 10_000):
            file = Path(folder) / f"{count}.json"
            file.write_text(json.dumps(rows[:count]))
            options = "--by", "through,port", "-o", file.with_suffix(".parquet")
            elapsed, peak, _ = pathsum_process("run", "pythia-70m", file, *options)
            job = f"pythia-70m, the whole process, {count:,} pairs to Parquet"
            report(job, f"{elapsed:.0f} s", f"{peak:.2f} GB")
