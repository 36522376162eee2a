"""a random bfloat16 Llama of eight billion parameters on a GPU, beside its own forward pass"""

import statistics
from collections.abc import Callable, Iterator

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import pathsum

from harness import report, seconds

CONFIG = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
)
LENGTHS = (128, 2000)
TARGET, VERSUS = 2000, 3000


def random_llama() -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def prompt(length: int) -> list[int]:
    return torch.randint(1000, 100_000, (length,), generator=torch.manual_seed(0)).tolist()


def jobs(model: pathsum.Model, ids: list[int]) -> Iterator[tuple[str, Callable[[], object]]]:
    def changed(position: int) -> list[int]:
        return [*ids[:position], ids[position] + 1, *ids[position + 1 :]]

    def expand(contrast: list[int] | None = None) -> pathsum.Expansion:
        return model.expand(ids, TARGET, VERSUS, contrast=contrast)

    middle, early = changed(len(ids) // 2), changed(1)
    yield "explain, frozen", lambda: str(expand().explain())
    yield "explain, a contrast", lambda: str(expand(middle).explain())
    yield "a contrast's top 20", lambda: expand(middle).top(20)
    yield "the same, second token changed", lambda: expand(early).top(20)
    yield (
        "circuit of 100 edges",
        lambda: model.circuit(ids, target=TARGET, versus=VERSUS, contrast=middle, edges=100),
    )


def timed(job: Callable[[], object]) -> float:
    """The median of three runs after a warm-up. A long job is run once, and needs no warm-up."""

    def finished() -> None:
        job()
        torch.cuda.synchronize()

    first = seconds(finished)
    return first if first > 10 else statistics.median(seconds(finished) for _ in range(3))


def main() -> None:
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing was timed.")
        return
    peer = random_llama()
    model = pathsum.load(peer)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for length in LENGTHS:
        ids = prompt(length)
        batch = torch.tensor([ids], device="cuda")
        unit = timed(lambda: peer(batch, logits_to_keep=1, use_cache=False))  # noqa: B023
        report(f"{length:,} tokens: F, the forward pass in bfloat16", f"{unit:7.3f} s")
        for name, job in jobs(model, ids):
            torch.cuda.reset_peak_memory_stats()
            try:
                time = timed(job)
            except pathsum.PathsumError as refusal:
                report(f"{length:,} tokens: {name}", f"refused: {refusal}")
                continue
            peak = torch.cuda.max_memory_allocated() / 1e9
            figures = f"{time:7.3f} s", f"{time / unit:5.0f} F", f"{peak:5.1f} GB"
            report(f"{length:,} tokens: {name}", *figures)
