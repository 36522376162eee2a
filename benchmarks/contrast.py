"""a contrast with one token changed in the middle: time in F, and memory beside a frozen explain"""

import pathsum

from harness import MARY, forward_pass, pathsum_process, prompt_ids, ratio, reference, report

NAMES = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
ROUNDS = {15: 9, 128: 5, 512: 3}


def changed(ids: list[int]) -> list[int]:
    """The middle token, replaced by the nearest later one that differs."""
    middle = len(ids) // 2
    other = next(token for token in ids[middle:] if token != ids[middle])
    return [*ids[:middle], other, *ids[middle + 1 :]]


def times(name: str, length: int) -> None:
    model, ids = pathsum.load(name, device="cpu"), prompt_ids(name, length)
    unit = forward_pass(reference(name), ids)

    def expand() -> pathsum.Expansion:
        return model.expand(ids, contrast=changed(ids))

    jobs = {
        "split by through,port": lambda: expand().split("through,port"),
        "top 20, fast": lambda: expand().top(20, prove=False),
    }
    if length == 15:
        # The middle token is "the", whose change matters little and is spread over many paths.
        named = model.expand(MARY.replace("John gave", "Mary gave"))._run.case.ids
        readme = "top 20, fast, with the README's contrast"
        jobs[readme] = lambda: model.expand(ids, contrast=named).top(20, prove=False)
    for job, function in jobs.items():
        passes, seconds = ratio(function, unit, ROUNDS[length])
        label = f"{name.partition('/')[2]}, {length} tokens: expand, {job}"
        report(label, f"{passes:6.2f} F", f"(F = {seconds:.3f} s)")


def memory(name: str, length: int) -> None:
    ids = prompt_ids(name, length)
    prompt, contrast = (" ".join(map(str, each)) for each in (ids, changed(ids)))
    _, frozen, _ = pathsum_process("explain", name, prompt, "--ids")
    _, peak, _ = pathsum_process("explain", name, prompt, "--ids", "--contrast", contrast)
    label = f"{name.partition('/')[2]}, {length} tokens: peak memory of explain"
    report(label, f"{peak / frozen:.2f} of frozen", f"({peak:.2f} GB)")


def main() -> None:
    for name in NAMES:
        for length in ROUNDS:
            times(name, length)
            memory(name, length)
