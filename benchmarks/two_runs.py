"""other lengths, an edit and other weights: time over that of a contrast of equal length"""

import tempfile
from collections.abc import Callable

import torch

import pathsum

from contrast import NAMES, changed
from harness import pathsum_process, prompt_ids, ratio, reference, report

ROUNDS = {15: 5, 128: 3, 512: 2}
QUESTIONS: dict[str, Callable[[pathsum.Expansion], object]] = {
    "through,port": lambda paths: paths.split("through,port"),
    "top 20": lambda paths: paths.top(20, prove=False),
}


def fine_tune(name: str) -> pathsum.Model:
    """GPT-2 has none of its own, so it gets noise of a twentieth of each weight."""
    if "SmolLM2" in name:
        return pathsum.load(f"{name}-Instruct", device="cpu")
    model, random = reference(name), torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        tensor *= 1 + 0.05 * torch.randn(tensor.shape, generator=random)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return pathsum.load(folder, device="cpu")


def times(name: str, model: pathsum.Model, tuned: pathsum.Model, length: int) -> None:
    ids, middle = prompt_ids(name, length), length // 2
    other = changed(ids)
    others = {
        "two tokens for one": {"contrast": [*other[: middle + 1], ids[1], *other[middle + 1 :]]},
        "a middle head zeroed": {"edit": f"L{model.info().layers // 2}H0"},
        "that token by an edit": {"edit": "input", "contrast": other},
        "other weights": {"contrast_model": tuned},
    }
    for question, ask in QUESTIONS.items():
        for kind, options in others.items():
            share, seconds = ratio(
                lambda ask=ask, options=options: ask(model.expand(ids, **options)),
                lambda ask=ask: ask(model.expand(ids, contrast=other)),
                ROUNDS[length],
            )
            label = f"{name.partition('/')[2]}, {length} tokens: {question}, {kind}"
            report(label, f"{share:5.2f} of a contrast", f"({seconds:.2f} s)")


def adapter_memory(name: str) -> None:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    with tempfile.TemporaryDirectory() as folder:
        peft.get_peft_model(reference(name), config).save_pretrained(folder)
        ids = prompt_ids(name, 15)
        prompt, other = (" ".join(map(str, each)) for each in (ids, changed(ids)))
        _, alone, _ = pathsum_process("explain", folder, prompt, "--ids", "--contrast", other)
        _, both, _ = pathsum_process("explain", folder, prompt, "--ids", "--contrast-model", "base")
    label = f"{name.partition('/')[2]}: peak memory of an adapter against its base"
    report(label, f"{both / alone:5.2f} of a contrast", f"({both:.2f} GB)")


def main() -> None:
    for name in NAMES:
        model, tuned = pathsum.load(name, device="cpu"), fine_tune(name)
        for length in ROUNDS:
            times(name, model, tuned, length)
        adapter_memory(name)
