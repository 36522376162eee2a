"""contrasts of long prompts, with the third token changed: whole processes' memory, and time in F"""

import json
import sys

import psutil

import pathsum

from harness import forward_pass, process, prompt_ids, reference, report, seconds

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
QUESTIONS = {
    "top 10": lambda paths: paths.top(10),
    "split by token": lambda paths: paths.split("token"),
}


def ask(name: str, question: str, text: str) -> None:
    """In a process of its own. It prints the seconds, and the gigabytes that the model alone takes."""
    model, ids = pathsum.load(name, device="cpu"), json.loads(text)
    model.expand(ids[:4]).split("head")
    alone = psutil.Process().memory_info().rss / 1e9
    other = [*ids[:2], ids[3], *ids[3:]]
    elapsed = seconds(lambda: QUESTIONS[question](model.expand(ids, contrast=other)))
    print(json.dumps([elapsed, alone]))


def measure(name: str, length: int, question: str) -> None:
    ids = prompt_ids(name, length)
    peer = forward_pass(reference(name), ids)
    before = seconds(peer) if length > 2000 else min(seconds(peer) for _ in range(3))
    _, peak, output = process(sys.executable, __file__, name, question, json.dumps(ids))
    (elapsed, alone), unit = json.loads(output), (before + seconds(peer)) / 2
    report(
        f"{name.partition('/')[2]}, {length:,} tokens: {question}",
        f"{elapsed / unit:4.1f} F ({elapsed:.0f} s)",
        f"{peak:.2f} GB, of which {peak - alone:.2f} beyond the model",
    )


def main() -> None:
    measure(GPT2, 1024, "top 10")
    for length in (800, 8000):
        measure(SMOLLM2, length, "split by token")


if __name__ == "__main__":
    ask(*sys.argv[1:])
