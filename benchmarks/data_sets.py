"""on GPT-2: mean paths beside each prompt's largest, and a file's activations beside transformers'"""

from functools import partial

from transformers import AutoTokenizer

import pathsum

import tasks
from harness import ratio, reference, report

NAME = "openai-community/gpt2"
SITES = ("R6@-1", "stream@-1")


def main() -> None:
    model, peer = pathsum.load(NAME), reference(NAME).transformer
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    rows = tasks.rows("indirect object, third name", 300, tokenizer.encode)
    for kind, pairs in (("prompts", False), ("pairs", True)):
        run = partial(model.run, rows[:20], pairs=pairs)
        times, unit = ratio(partial(run, mean_top=20), partial(run, top=20), 2)
        report(f"20 {kind}, mean_top=20", f"{times:.2f} of top=20's {unit:.1f} s")
    texts = [tokenizer.bos_token + row["prompt"] for row in rows]

    def forward() -> None:
        for start in range(0, len(texts), 64):
            batch = tokenizer(texts[start : start + 64], padding=True, return_tensors="pt")
            peer(**batch, output_hidden_states=True, use_cache=False)

    for site in SITES:
        times, unit = ratio(partial(model.activations, rows, site), forward, 2)
        report(f"300 prompts, {site}", f"{times:.2f} of transformers' {unit:.1f} s")
