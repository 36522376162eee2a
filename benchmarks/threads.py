"""giving each thread a stretch of a weight, against the plain product, on GPT-2's matrices"""

from collections.abc import Callable
from functools import partial

import torch

from pathsum.model.precision import matmul

from harness import ratio, report


def products(product: Callable, rows: int, weights: list[torch.Tensor]) -> None:
    for weight in weights:
        product(weight.new_ones(rows, len(weight)), weight)


def main() -> None:
    # Together they are far larger than any cache, as a model's are.
    stored = [torch.randn(shape) for shape in [(768, 3072), (3072, 768)] * 12]
    default = torch.get_num_threads()
    for threads in (1, 2, 16):
        torch.set_num_threads(threads)
        for way, weights in (("forwards", stored), ("transposed", [each.T for each in stored])):
            figures = []
            for rows in (1, 15, 45, 128):
                ours, plain = (
                    partial(products, each, rows, weights) for each in (matmul, torch.mm)
                )
                figures.append(f"{rows} rows {ratio(ours, plain)[0]:.2f}")
            report(f"{threads} threads, {way}: share of the plain time", *figures)
    torch.set_num_threads(default)
