"""each job in units of F, transformers' forward pass on the same prompt"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import pathsum

from harness import forward_pass, prompt_ids, ratio, reference, report

PATTERNS = ("... > (L9H8|L9H6|L10H0)", "input@2 > ... > L5-8H* > head{1,3}")


def mlp_matrices(model: pathsum.Model, ids: list[int]) -> None:
    """What an exact C needs: each position's MLP as one matrix, in all but the last layer."""
    run = model.expand(ids)._run
    identity = torch.eye(run.width)
    for wire in [stage.wire for stage in run.stages if stage.wire][:-1]:
        for row in range(len(ids)):
            wire.reader.matrix(run.at(slice(row, row + 1)), identity)


def jobs(model: pathsum.Model, ids: list[int]) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "expand, split by head", lambda: model.expand(ids).split("head")
    yield "the same, and the error", lambda: model.expand(ids).split("head").error
    yield "expand, top 20, fast", lambda: model.expand(ids).top(20, prove=False)
    if len(ids) == 15:
        yield "expand, top 1,000, fast", lambda: model.expand(ids).top(1000, prove=False)
        yield "expand, top 10,000, fast", lambda: model.expand(ids).top(10_000, prove=False)
        yield "expand, top 20, proven", lambda: model.expand(ids).top(20, prove=True)
        yield "proven, floor: the MLPs' matrices", partial(mlp_matrices, model, ids)
    if len(ids) <= 128:
        paths = model.expand(ids)
        for pattern in PATTERNS:
            states = paths._paths.matching(pattern).automaton.states
            yield f"a sum with {states} states", partial(paths.sum, pattern)
        yield "tree of 20", paths.tree
        yield "one attention edge", partial(paths.attention, "L9H6")


def main() -> None:
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):
        model, peer = pathsum.load(name, device="cpu"), reference(name)
        for length in (15, 128, 512):
            ids = prompt_ids(name, length)
            for job, function in jobs(model, ids):
                slow = "proven" in job or "10,000" in job
                rounds = 1 if slow else {15: 9, 128: 5, 512: 3}[length]
                times, unit = ratio(function, forward_pass(peer, ids), rounds)
                label = f"{name.partition('/')[2]}, {length} tokens: {job}"
                report(label, f"{times:6.2f} F", f"(F = {unit:.3f} s)")
