"""GPT-2's composition scores against TransformerLens 3.9, and an OV table against a dense scan"""

import sys
import time

import torch

import pathsum

from harness import peer_process, process, report, seconds

# Every page of the weights is touched first, so that the difference is the table's alone.
_LOAD = "import pathsum; model = pathsum.load('gpt2'); model.expand('a')"


def dense_largest(table: pathsum.LowRank, k: int) -> torch.Tensor:
    best = [(rows @ table.right).flatten().topk(k).values for rows in table.left.split(1024)]
    return torch.cat(best).topk(k).values


def main() -> None:
    model = pathsum.load("gpt2", device="cpu")
    theirs = float(peer_process(3, "hooked.py", "composition")[2].split()[-1])
    ours = min(seconds(model.compose) for _ in range(3))
    report(
        "all composition scores",
        f"{theirs / ours:.1f} times faster",
        f"({ours:.2f} s, {theirs:.1f} s)",
    )

    for embedding in ("plain", "effective"):
        ov_table(embedding)


def ov_table(embedding: str) -> None:
    """Both sides start from the weights, so both pay for the embedding."""
    fast, slow = (pathsum.load("gpt2", device="cpu") for _ in range(2))
    start = time.perf_counter()
    found = fast.table("ov", "L9H9", top=100, embedding=embedding)
    middle = time.perf_counter()
    expected = dense_largest(slow.matrix("ov", "L9H9", embedding=embedding), 100)
    ours, theirs = middle - start, time.perf_counter() - middle
    torch.testing.assert_close(torch.tensor([row.value for row in found]), expected)
    job = f"{_LOAD}; model.table('ov', 'L9H9', top=100, embedding='{embedding}')"
    with_table, alone = (process(sys.executable, "-c", code)[1] for code in (job, _LOAD))
    report(
        f"100 largest OV entries of L9H9, {embedding} embedding",
        f"{theirs / ours:.1f} times faster",
        f"({ours:.2f} s, {theirs:.1f} s)",
        f"{1000 * (with_table - alone):.0f} MB beyond the model",
    )
