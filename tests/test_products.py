from itertools import product

import pytest
import torch
from jaxtyping import TypeCheckError

from pathsum.model import maps


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("stored", [torch.float64, torch.bfloat16])
def test_a_product_is_the_same_however_the_weight_is_cut(monkeypatch, threads, stored):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(maps, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(maps, "_WIDENED_ON_CPU", 200)
    random = torch.Generator().manual_seed(0)
    whole = torch.randn(50, 50, generator=random).to(stored)
    for matrix, m, n, batch in product(
        (whole, whole.T), (48, 49), (1, 7, 12), ([], [0], [2, 3], [200])
    ):
        x, weight = torch.randn(*batch, m, generator=random).double(), matrix[:m, :n]
        torch.testing.assert_close(maps.matmul(x, weight), x @ weight.double())


def test_the_shapes_in_signatures_are_enforced_in_these_tests():
    with pytest.raises(TypeCheckError):
        maps.matmul(torch.ones(2, 3), torch.ones(4, 5))
