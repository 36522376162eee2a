"""the time of `generate` beside transformers', and of `sources` beside a forward pass and ContextCite"""

from functools import partial

import torch

import pathsum

from harness import forward_pass, prompt_ids, ratio, reference, report
from passages import passage
from sources import context_cite

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
SENTENCES = (9, 120)  # about 200 and 2,000 tokens


def generating(name: str, model: pathsum.Model, peer: torch.nn.Module, length: int) -> None:
    ids = prompt_ids(name, length)
    theirs = partial(peer.generate, torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
    reply = model.generate(ids, NEW_TOKENS)
    assert list(reply.ids) == theirs()[0, length:].tolist()
    times, unit = ratio(partial(model.generate, ids, NEW_TOKENS), theirs, 3)
    report(f"generate, after {length:,} tokens", f"{times:5.2f} of transformers' {unit:.1f} s")


def sourcing(name: str, model: pathsum.Model, peer: torch.nn.Module, sentences: int) -> None:
    asked = passage("one fact", 0, sentences)
    answer = asked.pieces[asked.planted[0]].strip()
    job = partial(model.sources, asked.prompt, asked.pieces, answer, chat=True)
    length = len(job(check=0).tokens)
    unit_job = forward_pass(peer, prompt_ids(name, length))
    (theirs,) = context_cite(name, [asked], [answer])
    jobs = {
        "the shares": lambda: job(check=0),
        "with the heads": lambda: job(check=0).heads,
        "all that is printed": lambda: str(job()),
    }
    for what, ours in jobs.items():
        times, unit = ratio(ours, unit_job, 5 if length < 500 else 1)
        share = f"{times * unit / theirs['seconds']:.2f} of ContextCite's {theirs['seconds']:.0f} s"
        report(f"sources, {length:,} tokens: {what}", f"{times:5.1f} F of {unit:.2f} s", share)


def main() -> None:
    model, peer = pathsum.load(NAME), reference(NAME)
    for length in (15, 2000):
        generating(NAME, model, peer, length)
    for sentences in SENTENCES:
        sourcing(NAME, model, peer, sentences)
